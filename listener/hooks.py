"""Calls the hooks that users put on a queue. None of them can stop the listener or stall it."""

import asyncio
from collections.abc import Callable, Sequence

from listener.watcher import STOP, Stop
from pubsub.dead_letters import DeadLetter
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import seconds
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import OnError, Tasks
from triggers._runtime.user_code import UserCode
from triggers.observers import ObserverCaller

log = get_logger("wakeq.listener")

_EMPTY_HOOK_TIMEOUT = 5.0  # Its worker reads nothing meanwhile.
_DEAD_LETTER_HOOK_TIMEOUT = 60.0
_DEAD_LETTER_HOOK_CALLS = 4
_DEAD_LETTER_HOOK_RETRY = Backoff(0.5, 2)


class QueueHooks:
    """The lists are the declared ones, so a hook that is added later is called too."""

    def __init__(
        self,
        queue: str,
        on_empty: Sequence[Callable[[int], object]],
        on_work: Sequence[Callable[[], object]],
        on_dead_letter: Sequence[Callable[[DeadLetter], object]],
        user_code: UserCode,
        on_handler_error: OnError,
    ) -> None:
        self._queue, self._user_code, self._on_handler_error = queue, user_code, on_handler_error
        self._on_empty, self._on_work, self._on_dead_letter = on_empty, on_work, on_dead_letter
        self._calls = Tasks()

    async def queue_empty(self, idle_count: int) -> float | Stop | None:
        chosen: float | Stop | None = None
        for hook in self._on_empty:
            try:
                async with asyncio.timeout(_EMPTY_HOOK_TIMEOUT):
                    answer = await self._user_code.call(hook, idle_count)
                if answer is not None:
                    chosen = STOP if answer is STOP else seconds(answer, "a hook's delay")
            except Exception:
                log.exception("A queue-empty hook of queue %r failed", self._queue)
        return chosen

    def work_detected(self) -> None:
        async def call(hook: Callable[[], object]) -> None:
            try:
                await self._user_code.call(hook)
            except Exception:
                log.exception("A work-detected hook of queue %r failed", self._queue)

        for hook in self._on_work:
            self._calls.spawn(call(hook))

    async def dead_letter(self, letter: DeadLetter) -> None:
        for hook in self._on_dead_letter:
            await self._call_dead_letter_hook(hook, letter)

    async def close(self, observers: Sequence[ObserverCaller], error: BaseException | None) -> None:
        """Tell the queue's observers that nothing more is coming, and wait briefly for all."""
        for observer in observers:
            self._calls.spawn(observer.send_end(self._user_code, error))
        await self._calls.join(5)
        await self._calls.cancel(1)

    async def _call_dead_letter_hook(
        self, hook: Callable[[DeadLetter], object], letter: DeadLetter
    ) -> None:
        for call in range(1, _DEAD_LETTER_HOOK_CALLS + 1):
            try:
                async with asyncio.timeout(_DEAD_LETTER_HOOK_TIMEOUT):
                    await self._user_code.call(hook, letter)
                return
            except Exception as error:
                if call < _DEAD_LETTER_HOOK_CALLS:
                    await asyncio.sleep(_DEAD_LETTER_HOOK_RETRY.delay(call))
                else:
                    log.exception("An on_dead_letter hook failed %d times on %r", call, letter.id)
                    self._on_handler_error(error)
