"""Turns an async client into a blocking one."""

import asyncio
import functools
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from triggers._runtime.forks import PerProcess
from triggers._runtime.loop_thread import block_on, close_unattended, shared_loop


class _AsyncClient(Protocol):
    async def __aenter__(self) -> object: ...

    async def close(self) -> None: ...


P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A", bound=_AsyncClient)


class BlockingClient(Generic[A]):
    """Runs a client's calls on the shared loop thread, and waits for each.

    A client that is left open is closed when this object is collected, or at exit. That calls
    `finalize` if it is given, and the client's `close` if not.
    """

    _borrowed_loop: PerProcess[asyncio.AbstractEventLoop] | None = None

    def __init__(
        self, client: A, finalize: Callable[[], Coroutine[Any, Any, None]] | None = None
    ) -> None:
        self._client = client
        block_on(client.__aenter__())
        weakref.finalize(self, close_unattended, finalize or client.close)

    @classmethod
    def over(cls, client: A) -> Self:
        """Let other threads use a client that belongs to the running loop."""
        wrapper = cls.__new__(cls)
        wrapper._client = client
        # That loop does not run in a forked child, which uses its own shared loop instead.
        wrapper._borrowed_loop = PerProcess(asyncio.get_running_loop)
        wrapper._borrowed_loop.get()
        return wrapper

    def _wait(self, work: Coroutine[Any, Any, R]) -> R:
        return block_on(work, self._loop())

    def _loop(self) -> asyncio.AbstractEventLoop:
        return (self._borrowed_loop and self._borrowed_loop.get_if_made()) or shared_loop()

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
    """The blocking form of an async client's method."""

    @functools.wraps(method)
    def call_and_wait(self: BlockingClient[A], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._wait(method(self._client, *args, **kwargs))

    return call_and_wait
