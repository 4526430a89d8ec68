"""One event loop that holds many processes, each of which can be paused, suspended or killed."""

import asyncio
import contextvars
import heapq
import itertools
import math

from listener.testing.virtual_loop import VirtualLoop

_owner = contextvars.ContextVar("process", default=None)


class Process:
    """Owns each callback that is scheduled in its context, and so each task that it starts."""

    def __init__(self, name, skew):
        self.name, self.skew = name, skew
        self.killed_by = None
        """What a handler gave as the cause, if one killed it."""
        self.context = contextvars.Context()
        self.context.run(_owner.set, self)
        self.alive, self.paused, self.stopped_cleanly = True, False, False
        self.resumed_at = -math.inf
        self.lag = 0.0
        """How far suspensions have put its monotonic clock behind."""
        self.steps_left = math.inf
        self.out_of_steps = None
        self.parked = []


class ProcessLoop(VirtualLoop):
    """Has no I/O and no threads. Timers that are due together fire in the order they were set."""

    can_be_suspended = True
    """A family that pauses no process may turn this off, which makes long waits free."""

    def __init__(self):
        self.process = None
        """Whose callback is running; None for the world outside all processes."""
        super().__init__()
        self._timers, self._order = [], itertools.count()
        self._tasks, self._frozen = [], {}
        self._outside = contextvars.Context()
        self._steps, self.most_steps = 0, 500_000
        """A run that takes more steps than this is spinning."""

    def time(self):
        return self.now - self.process.lag if self.process else self.now

    def wall_time(self):
        return super().wall_time() + (self.process.skew if self.process else 0)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        due = when + self.process.lag if self.process else when
        heapq.heappush(self._timers, (due, next(self._order), handle))
        return handle

    def call_soon_threadsafe(self, callback, *args, context=None):
        return self.call_soon(callback, *args, context=context)

    def create_task(self, coro, **options):
        # Kept, or the garbage collector would run a killed process's clean-up.
        self._tasks.append(super().create_task(coro, **options))
        return self._tasks[-1]

    def run_in_executor(self, executor, func, *args):
        raise AssertionError(f"{func!r} needs a thread, which would make the run unrepeatable")

    def outside(self, delay, callback, *args):
        """Schedule something that happens whatever becomes of the process that set it off."""
        handle = asyncio.Handle(callback, args, self, self._outside)
        heapq.heappush(self._timers, (self.now + delay, next(self._order), handle))

    def pause(self, process, duration, *, suspend):
        """Like SIGSTOP. With `suspend`, like a closed laptop: its monotonic clock stops too."""
        process.paused = True
        if suspend:
            process.lag += duration
            self._timers[:] = sorted(
                (due + duration * (handle._context.get(_owner) is process), order, handle)
                for due, order, handle in self._timers
            )
        self.outside(duration, self._resume, process)

    def close(self):
        """Unwind every task, so that nothing of this run is left to disturb the next."""
        self.set_exception_handler(lambda loop, context: None)
        self.run_until_complete(self._unwind())
        super().close()

    async def _unwind(self):
        self._timers.clear()
        self._steps, me = -math.inf, asyncio.current_task()
        while tasks := [task for task in self._tasks if not task.done() and task is not me]:
            for process in list(self._frozen):
                process.alive, process.steps_left = True, math.inf
                self._resume(process)
            for task in tasks:
                task.cancel()
            await asyncio.sleep(0)
        for task in self._tasks:
            if task is not me and not task.cancelled():
                task.exception()

    def _resume(self, process):
        process.paused, process.resumed_at = False, self.now
        self._ready.extend(process.parked)
        process.parked.clear()

    def _run_once(self):
        ready, timers = self._ready, self._timers
        if not ready and not self._stopping:
            self.now = max(self.now, timers[0][0])
        while timers and timers[0][0] <= self.now:
            ready.append(heapq.heappop(timers)[2])
        self._steps += len(ready)
        if self._steps > self.most_steps:
            self._steps = 0
            self.call_exception_handler({"message": "the run is spinning"})
        for _ in range(len(ready)):
            handle = ready.popleft()
            if not handle._cancelled:
                self._step(handle, handle._context.get(_owner))

    def _step(self, handle, process):
        if process and (process.paused or not process.alive):
            process.parked.append(handle)
            self._frozen[process] = None
            return
        self.process = process
        handle._run()
        self.process = None
        if process:
            process.steps_left -= 1
            if process.steps_left == 0:
                process.out_of_steps()
