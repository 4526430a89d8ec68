"""The puts under way on one connection. They outlive a caller that is cancelled or interrupted."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pubsub.errors import PublishError
from triggers._runtime.tasks import Tasks

R = TypeVar("R")


class Puts:
    def __init__(self) -> None:
        self.tasks = Tasks()
        self._awaited: dict[asyncio.Future[Any], None] = {}
        self._closed = False

    def outcome(self) -> asyncio.Future[Any]:
        """A future for a put's result, which `close` fails if nothing has resolved it."""
        if self._closed:
            raise PublishError("The publisher has been closed")
        outcome = asyncio.get_running_loop().create_future()
        self._awaited[outcome] = None
        outcome.add_done_callback(self._forget)
        return outcome

    def start(self, put: Callable[[], Awaitable[R]]) -> asyncio.Future[R]:
        outcome: asyncio.Future[R] = self.outcome()
        self.tasks.spawn(resolve([outcome], put))
        return outcome

    async def close(self, timeout: float) -> None:
        self._closed = True
        await self.tasks.join(timeout)
        await self.tasks.cancel()
        unanswered = PublishError(
            "The publisher was closed before storage answered; what was published may still run"
        )
        _fail(list(self._awaited), unanswered)

    def _forget(self, outcome: asyncio.Future[Any]) -> None:
        del self._awaited[outcome]
        if not outcome.cancelled():
            outcome.exception()  # Its caller may be gone, and asyncio would complain.


async def resolve(outcomes: list[asyncio.Future[R]], put: Callable[[], Awaitable[R]]) -> None:
    try:
        result = await put()
    except Exception as error:
        _fail(outcomes, error)
    else:
        for outcome in outcomes:
            if not outcome.done():
                outcome.set_result(result)


def _fail(outcomes: list[asyncio.Future[R]], error: Exception) -> None:
    for outcome in outcomes:
        if not outcome.done():
            outcome.set_exception(error)
