"""What every fiber shares: the queue, batches, pausing, timers and closing."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from itertools import repeat
from threading import Lock, get_ident
from typing import Any, Protocol, Self

from listener.fibers.clocks import Clock, nanoseconds, shared_clock
from listener.fibers.executors import FAIL_SAFE, Executor
from triggers._runtime.clock import Duration, seconds
from triggers.errors import WakeqError

Task = Callable[..., object]
Dispatcher = Callable[[Callable[[], None]], object]

_MAX_BATCH = 1024


class FiberClosed(WakeqError):
    """The fiber, or its event loop, is closed. The task was not accepted."""


class FiberFull(WakeqError):
    """The fiber already holds `max_queued` tasks. The task was not accepted."""


class Action(Protocol):
    """A reusable task, which `release` can return to its owner's pool.

    Enqueuing one allocates nothing. That is worth the trouble only for very long queues.
    """

    def execute(self) -> object: ...

    def release(self) -> object:
        """Called once after `execute`, even if that raised."""


class Fiber:
    """A queue of tasks that run one at a time, in order. Any thread may call any method."""

    # Tasks run in batches. The dispatcher is a function that arranges for one batch to be run, for
    # example by handing it to a thread pool.
    #
    # Whoever sets `_active` must call `_dispatch_batch`. The flag stays set until a batch ends with
    # nothing left to run. So only one batch runs at a time, and it takes tasks without the lock.
    # Neither a task nor the dispatcher is ever called under the lock.

    # Most fibers never change these. As class attributes, they keep a fiber cheap to make.
    _executor: Executor = FAIL_SAFE
    _max_queued: int | None = None
    _timers: "set[Timer] | None" = None
    _pause_alarm: int | None = None
    _drained: Future[bool] | None = None

    def __init__(
        self, dispatch: Dispatcher, executor: Executor | None, max_queued: int | None
    ) -> None:
        self._dispatch = dispatch
        self._lock = Lock()
        self._tasks: deque[Any] = deque()  # Each is `(fn, args)` or an `Action`.
        self._active = self._paused = self._closed = False
        self._may_refuse = False  # Until it is set, `enqueue` skips its checks.
        self._batches_started = 0
        if executor is not None:
            if not isinstance(executor, Executor):
                raise TypeError(f"executor must be a listener.fibers.Executor, not {executor!r}")
            self._executor = executor
        if max_queued is not None:
            if type(max_queued) is not int or max_queued < 1:
                raise ValueError(f"max_queued must be a whole number above 0, not {max_queued!r}")
            self._max_queued, self._may_refuse = max_queued, True

    @property
    def queued(self) -> int:
        """How many tasks wait, not counting the one that is running."""
        return len(self._tasks)

    @property
    def paused(self) -> bool:
        return self._paused

    @property
    def closed(self) -> bool:
        return self._closed

    def enqueue(self, fn: Task | Action, /, *args: Any) -> None:
        """Run `fn(*args)` after everything queued. Raises `FiberClosed` or `FiberFull`."""
        task = (fn, args) if callable(fn) else _as_action(fn, args)
        with self._lock:
            if self._may_refuse:
                self._check_open()
                if self._max_queued is not None and len(self._tasks) >= self._max_queued:
                    raise FiberFull(f"the fiber is full: max_queued is {self._max_queued}")
            self._tasks.append(task)
            if self._active or self._paused:
                return
            self._active = True
        self._dispatch_batch(self._run, task)

    def schedule(
        self, delay: Duration, fn: Task, /, *args: Any, every: Duration | None = None
    ) -> "Timer":
        """Enqueue `fn(*args)` after `delay`, and from then on at intervals of `every`."""
        wait = nanoseconds(delay, "delay")
        interval = None if every is None else nanoseconds(every, "every", least=1e-6)
        if not callable(fn):
            raise TypeError(f"schedule takes a delay and then a callable, not {type(fn).__name__}")
        with self._lock:
            self._check_open()
            timer = Timer(self, fn, args, self._clock().now() + wait, interval)
            if self._timers is None:
                self._timers = set()
            self._timers.add(timer)
        return timer

    def pause(self, timeout: Duration | None = None) -> None:
        """Start no more tasks until `resume`, `close` or the timeout. Pauses do not nest."""
        wait = None if timeout is None else nanoseconds(timeout, "timeout")
        with self._lock:
            if self._closed:
                return
            if self._pause_alarm is not None:
                self._cancel_pause_alarm()
            if wait is not None:
                clock = self._clock()
                self._pause_alarm = clock.set_alarm(clock.now() + wait, self._on_pause_timeout)
            self._paused = True

    def resume(self, first: Task | Action | None = None, /, *args: Any) -> None:
        """End the pause, if there is one, and run `first(*args)` before everything queued."""
        task = None
        with self._lock:
            if first is not None:
                task = (first, args) if callable(first) else _as_action(first, args)
                self._check_open()
                self._tasks.appendleft(task)
            must_dispatch = self._unpause()
        if must_dispatch:
            self._dispatch_batch(self._run, task)

    def close(self, timeout: Duration | None = None) -> bool:
        """Refuse new tasks, cancel timers, end any pause, and wait for what is queued to run.

        Returns whether every task has run. With no timeout, it returns at once if waiting could
        deadlock, as it would inside one of the fiber's own tasks.
        """
        timeout = None if timeout is None else seconds(timeout, "timeout")
        drained = self._begin_closing()
        try:
            return drained.result(0 if timeout is None and not self._may_block() else timeout)
        except TimeoutError:
            return False

    async def aclose(self) -> bool:
        """`close` for coroutines other than the fiber's own tasks, which would wait forever."""
        return await asyncio.wrap_future(self._begin_closing())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _clock(self) -> Clock:
        return shared_clock.get()

    def _may_block(self) -> bool:
        """Whether the tasks are sure to run while this thread waits for them."""
        return False

    def _check_open(self) -> None:
        if self._closed:
            raise FiberClosed("the fiber is closed and takes no more tasks")

    def _cancel_pause_alarm(self) -> None:
        assert self._pause_alarm is not None
        self._clock().cancel(self._pause_alarm)
        self._pause_alarm = None

    def _unpause(self) -> bool:
        """Call it under the lock. Returns whether the caller must now call `_dispatch_batch`."""
        if self._pause_alarm is not None:
            self._cancel_pause_alarm()
        self._paused = False
        if self._active or not self._tasks:
            return False
        self._active = True
        return True

    def _on_pause_timeout(self, alarm: int) -> None:
        with self._lock:
            must_dispatch = alarm == self._pause_alarm and self._unpause()
        if must_dispatch:
            self._dispatch_batch(self._run)

    def _begin_closing(self) -> Future[bool]:
        with self._lock:
            self._closed = self._may_refuse = True
            for timer in list(self._timers or ()):
                timer._stop()
            must_dispatch = self._unpause()
            if (drained := self._drained) is None:
                drained = Future()
                drained.set_running_or_notify_cancel()  # So that no waiter can cancel it.
                if self._active:
                    self._drained = drained
                else:
                    drained.set_result(True)
        if must_dispatch:
            self._dispatch_batch(self._run)
        return drained

    def _dispatch_batch(self, run: Callable[[], None], new_task: object = None) -> None:
        batches = self._batches_started
        try:
            self._dispatch(run)
        except Exception:
            # If no batch has started, the dispatcher itself failed, so the new task is taken back.
            # Otherwise the dispatcher ran the batch inline, and the error came from a task.
            if batches == self._batches_started:
                with self._lock:
                    self._tasks = deque(task for task in self._tasks if task is not new_task)
                self._end_batch(stalled=True)
            raise

    def _run(self) -> None:
        """Run one batch. If tasks remain, dispatch another, so that other fibers can run first."""
        errors: tuple[BaseException, ...] = ()
        while True:
            self._batches_started += 1
            executor = self._executor
            try:
                if executor is not FAIL_SAFE:
                    executor.before_batch()
                steps = self._batch_steps()
                while (coroutine := self._run_tasks(steps)) is not None:
                    executor.task_failed(_cannot_await(coroutine))
            except BaseException as error:
                errors += (error,)
            try:
                if executor is not FAIL_SAFE:
                    executor.after_batch()
            except BaseException as error:
                errors += (error,)
            if not (self._end_batch() and self._dispatch_next()):
                break
        if errors:
            raise errors[0] if len(errors) == 1 else BaseExceptionGroup("tasks failed", errors)

    def _batch_steps(self) -> Iterator[None]:
        """One step for each task of the batch. Tasks enqueued later wait for the next batch."""
        waiting = len(self._tasks)
        return repeat(None, waiting if waiting < _MAX_BATCH else _MAX_BATCH)

    def _run_tasks(self, steps: Iterator[None]) -> Coroutine[Any, Any, object] | None:
        """Run one task for each step. Stop at a pause, or to return a task's coroutine."""
        tasks = self._tasks
        for _ in steps:
            if self._paused:
                break
            task = tasks.popleft()
            try:
                if type(task) is tuple:
                    fn, args = task
                    result = fn(*args)
                    if result is not None and isinstance(result, Coroutine):
                        return result
                else:
                    _run_action(task)
            except (Exception, asyncio.CancelledError) as error:
                self._executor.task_failed(error)
        return None

    def _end_batch(self, stalled: bool = False) -> bool:
        """Return whether another batch is due.

        `stalled` means that none can run now, so any tasks wait for the next enqueue or resume.
        """
        with self._lock:
            if self._tasks and not self._paused and not stalled:
                return True
            self._active = False
            if not self._tasks:
                self._tasks = deque()  # An emptied deque keeps up to 8 KB of spare blocks.
            if not self._closed:
                return False
            drained, self._drained = self._drained, None
        if drained is not None:
            drained.set_result(not self._tasks)
        return False

    def _dispatch_next(self) -> bool:
        """Dispatch the next batch.

        Returns True if the dispatcher tried to run it inline. The caller then runs it in a loop,
        because recursion would overflow the stack on a long queue.
        """
        dispatching: int | None = get_ident()
        inline = False

        def run() -> None:
            nonlocal inline
            if dispatching == get_ident():
                inline = True
            else:
                self._run()

        self._dispatch_batch(run)
        dispatching = None
        return inline


def _as_action(task: object, args: tuple[object, ...]) -> object:
    if args or not (hasattr(task, "execute") and hasattr(task, "release")):
        raise TypeError(
            "a task is a callable and its arguments, as in enqueue(fn, 1, 2), or a lone object "
            f"with execute() and release(); got {type(task).__name__}"
        )
    return task


def _run_action(action: Action) -> None:
    try:
        result = action.execute()
        if result is not None and isinstance(result, Coroutine):
            result.close()
            raise TypeError(f"{type(action).__name__}.execute must be a def, not an async def")
    finally:
        action.release()


def _cannot_await(coroutine: Coroutine[Any, Any, object]) -> TypeError:
    with contextlib.suppress(RuntimeError):
        coroutine.close()
    name = getattr(coroutine, "__qualname__", "a task")
    return TypeError(f"{name} did not run: only a LoopFiber on an asyncio loop awaits coroutines")


class Timer:
    """The handle of a scheduled task."""

    # Its fiber's lock guards its state. A live timer has either an alarm set or one run queued,
    # never both. The next alarm is set only when a run starts, so runs cannot pile up.

    __slots__ = ("_alarm", "_call", "_due", "_fiber", "_interval")

    def __init__(
        self, fiber: Fiber, fn: Task, args: tuple[Any, ...], due: int, interval: int | None
    ) -> None:
        self._fiber, self._due, self._interval = fiber, due, interval
        self._call: tuple[Task, tuple[Any, ...]] | None = (fn, args)
        self._alarm = fiber._clock().set_alarm(due, self._on_alarm)

    def cancel(self) -> bool:
        """Keep the task from starting again, even if it is queued. False if that is too late."""
        with self._fiber._lock:
            return self._stop() is not None

    def _stop(self) -> object:
        call, self._call = self._call, None
        if call is not None and self._fiber._timers is not None:
            self._fiber._timers.discard(self)
            self._fiber._clock().cancel(self._alarm)
        return call

    def _on_alarm(self, alarm: int) -> None:
        fiber = self._fiber
        with fiber._lock:
            if self._call is None:
                return
            fiber._tasks.append((self._run, ()))
            if fiber._active or fiber._paused:
                return
            fiber._active = True
        fiber._dispatch_batch(fiber._run)

    def _run(self) -> object:
        with self._fiber._lock:
            if self._call is None:
                return None
            fn, args = self._call
            if self._interval is None:
                self._stop()
            else:
                clock = self._fiber._clock()
                missed = (clock.now() - self._due) // self._interval
                self._due += (missed + 1) * self._interval
                self._alarm = clock.set_alarm(self._due, self._on_alarm)
        return fn(*args)
