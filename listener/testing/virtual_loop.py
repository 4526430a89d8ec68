"""An event loop whose clock jumps to the next timer instead of waiting for it."""

import asyncio
import selectors
from typing import Any

_EPOCH = 1_800_000_000.0


class _Selector(selectors.DefaultSelector):
    def __init__(self, loop: "VirtualLoop") -> None:
        super().__init__()
        self._loop = loop

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        # A thread's work takes real time, so the clock may pass a timer only as really slowly.
        in_real_time = timeout is None or self._loop.busy_threads
        events = super().select(timeout if in_real_time else 0)
        if timeout and not events:
            self._loop.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    can_be_suspended = False
    """So an alarm need not look at the wall clock every second of a long wait."""

    def __init__(self, epoch: float = _EPOCH) -> None:
        self.now, self.epoch = 0.0, epoch
        self.busy_threads = 0
        super().__init__(_Selector(self))
        self._clock_resolution = 1e-6  # Wider than any rounding in `now`.

    def time(self) -> float:
        return self.now

    def wall_time(self) -> float:
        return self.epoch + self.now

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = super().run_in_executor(executor, func, *args)
        self.busy_threads += 1
        future.add_done_callback(self._thread_done)
        return future

    def _thread_done(self, future: object) -> None:
        self.busy_threads -= 1
