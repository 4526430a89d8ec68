"""What the publisher and the admin share: settings, connections, and a blocking shell."""

import asyncio
import functools
import os
import weakref
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from pubsub.connection import Connection
from pubsub.settings import Options, check_names, read_settings
from triggers._runtime.forks import never_finalize
from triggers._runtime.loop_thread import block_on, close_unattended

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A", bound="AsyncClient")


class AsyncClient:
    """Connects on first use, and anew in each event loop and each forked process."""

    def __init__(self, **options: Unpack[Options]) -> None:
        check_names(options)
        self._settings = read_settings(**options)
        self._connections: dict[asyncio.AbstractEventLoop, Connection] = {}
        self._pid = os.getpid()
        self._closed = self._borrowed = False
        self._requests: Counter[str] = Counter()

    @property
    def requests(self) -> int:
        """The storage requests made so far."""
        return sum(list(self._requests.values()))

    @classmethod
    def borrowing(cls, connection: Connection) -> Self:
        """A client on a connection of the running loop that someone else will close."""
        settings = connection.settings
        client = cls(storage=settings.storage, bus=settings.bus or "none", create=settings.create)
        client._connections[asyncio.get_running_loop()] = connection
        client._borrowed, client._requests = True, connection.requests
        return client

    def _connection(self) -> Connection:
        if self._closed:
            raise RuntimeError(f"this {type(self).__name__.removeprefix('Async')} is closed")
        self._leave_parent()
        loop = asyncio.get_running_loop()
        if loop not in self._connections:
            for ended in [other for other in list(self._connections) if other.is_closed()]:
                self._connections.pop(ended, None)
            self._connections[loop] = self._connect()
        return self._connections[loop]

    def _connect(self) -> Connection:
        return Connection(self._settings, self._requests)

    def _leave_parent(self) -> None:
        if self._pid != os.getpid():
            never_finalize(self._connections)
            self._pid, self._connections = os.getpid(), {}

    async def close(self) -> None:
        """Finish what is under way, then disconnect."""
        if self._borrowed:
            return
        self._closed = True
        self._leave_parent()
        connections, self._connections = self._connections, {}
        for loop, connection in connections.items():
            if loop is asyncio.get_running_loop():
                await connection.close()
            elif loop.is_running():
                # Not awaited: that loop may end first.
                asyncio.run_coroutine_threadsafe(connection.close(), loop)

    async def __aenter__(self) -> Self:
        self._connection()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class BlockingClient(Generic[A]):
    def __init__(self, client: A) -> None:
        self._client = client
        self._loops: dict[int, asyncio.AbstractEventLoop] = {}
        block_on(client.__aenter__())
        weakref.finalize(self, close_unattended, client.close)

    @classmethod
    def over(cls, client: A) -> Self:
        """A shell, for other threads, over a client of the running loop."""
        shell = cls.__new__(cls)
        # By process: that loop does not run in a forked child.
        shell._client, shell._loops = client, {os.getpid(): asyncio.get_running_loop()}
        return shell

    @property
    def requests(self) -> int:
        """The storage requests made so far."""
        return self._client.requests

    def _wait(self, work: Coroutine[Any, Any, R]) -> R:
        return block_on(work, self._loops.get(os.getpid()))

    def close(self) -> None:
        """Finish what is under way, then disconnect."""
        self._wait(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[BlockingClient[A], P], R]:
    """The blocking twin of an async client's method."""

    @functools.wraps(method)
    def twin(self: BlockingClient[A], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._wait(method(self._client, *args, **kwargs))

    return twin
