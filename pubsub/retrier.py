"""Makes a storage request: counts it, paces it while storage is throttling, and retries it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from pubsub.pacer import Pacer, Priority
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers.errors import Throttled, Unavailable

R = TypeVar("R")

TIMEOUT = 20.0
_RETRY = Backoff(0.05, 1)


@dataclass(frozen=True, slots=True)
class Retrier:
    queue_name: str
    requests: Counter[str]
    pacer: Pacer

    async def run(
        self,
        request: Callable[[], Awaitable[R]],
        on_unconfirmed: Callable[[], None] | None = None,
        timeout: float = TIMEOUT,
        priority: Priority | None = Priority.OTHER,
    ) -> R:
        """`on_unconfirmed` is called after each try that got no answer, and so may yet take effect.

        A request with no priority is not paced: blobs have limits of their own.
        """
        began, failures, pacer = monotonic(), 0, self.pacer
        while True:
            was_paced = False
            if pacer.is_on and priority is not None:
                was_paced = True
                await self._wait_for_turn(priority, began)
            self.requests[self.queue_name] += 1
            try:
                result = await request()
            except Unavailable as error:
                failing_since = began
                if not isinstance(error, Throttled):
                    if on_unconfirmed:
                        on_unconfirmed()
                elif priority is not None:
                    pacer.refused(was_paced=was_paced)
                    if priority is not Priority.OTHER:
                        # Giving up would lose a lease, so go on while other requests get through.
                        failing_since = max(began, pacer.accepted_at)
                if monotonic() >= failing_since + timeout:
                    raise
                failures += 1
                await asyncio.sleep(_RETRY.delay(failures))
            else:
                if was_paced:
                    pacer.accepted()
                return result

    async def _wait_for_turn(self, priority: Priority, began: float) -> None:
        try:
            async with asyncio.timeout_at(began + TIMEOUT if priority is Priority.OTHER else None):
                await self.pacer.wait_for_turn(priority, began)
        except TimeoutError:
            raise Throttled(
                f"Storage is throttling queue {self.queue_name!r}, and a request has waited "
                f"{TIMEOUT:g} seconds for its turn"
            ) from None
