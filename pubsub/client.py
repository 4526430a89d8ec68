"""What the publisher and the admin share: settings, and a connection for each event loop."""

import asyncio
from collections import Counter
from typing import Self, Unpack

from pubsub.connection import Connection
from pubsub.settings import Options, check_names, read_settings
from triggers._runtime.forks import PerProcess, never_finalize
from triggers._runtime.pool import is_exiting


class AsyncClient:
    """Connects on first use, and anew in each event loop and each forked process."""

    def __init__(self, **options: Unpack[Options]) -> None:
        check_names(options)
        self._settings = read_settings(**options)
        self._connections = PerProcess[dict[asyncio.AbstractEventLoop, Connection]](dict)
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
        client = cls(
            storage=settings.storage,
            bus=settings.bus or "none",
            create=settings.create,
            records=settings.records,
        )
        client._connections.get()[asyncio.get_running_loop()] = connection
        client._borrowed, client._requests = True, connection.requests
        return client

    def _connection(self) -> Connection:
        if self._closed:
            raise RuntimeError(f"this {type(self).__name__.removeprefix('Async')} is closed")
        connections, loop = self._connections.get(), asyncio.get_running_loop()
        if loop not in connections:
            for ended in [other for other in list(connections) if other.is_closed()]:
                connections.pop(ended, None)
            connections[loop] = self._connect()
            if is_exiting():  # Nothing may be left to close it, and aiohttp would complain of that.
                never_finalize(connections[loop])
        return connections[loop]

    def _connection_on(self, loop: asyncio.AbstractEventLoop) -> Connection | None:
        """The connection that this loop has open, if any. For any thread."""
        return None if self._closed else self._connections.get().get(loop)

    def _connect(self) -> Connection:
        return Connection(self._settings, self._requests)

    async def close(self) -> None:
        """Finish what is under way, then disconnect."""
        if self._borrowed:
            return
        self._closed = True
        await self._disconnect()

    async def _disconnect(self) -> None:
        """Like `close`, but a later call connects again, as one from an `atexit` function must."""
        connections, self._connections = self._connections.get(), PerProcess(dict)
        for loop, connection in connections.items():
            if loop is asyncio.get_running_loop():
                await connection.close()
            elif loop.is_running():
                # That loop may end before the close does, so do not wait for it.
                asyncio.run_coroutine_threadsafe(connection.close(), loop)

    async def __aenter__(self) -> Self:
        self._connection()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


def connection_of(client: AsyncClient) -> Connection:
    """For code that is built on a client, and shares its connection."""
    return client._connection()
