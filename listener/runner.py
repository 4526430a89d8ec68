"""Runs a queue's waiting items, in up to `concurrency` slots.

1. `add` queues a message's items, and `start_slots` starts a slot for each call that is ready.
2. A slot takes the next items from the queue's policy (`policies.py`), and passes them down the
   call chain (`handler.py`) in a fresh context. It is a task, or a thread for a `def` handler.
3. It records each item's outcome in the message's `Progress`, and ends when nothing is waiting.
"""

import asyncio
import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from listener.handler import CallChain, Entry, HandlerTimeout, Run
from listener.policies import Batches, OneByOne, OnePerKey, Policy, entries_of, take_newest
from listener.rules.outcome import NotRun, Progress, Release
from triggers._runtime import forks
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import call_on
from triggers._runtime.tasks import OnError, Tasks
from triggers._runtime.user_code import resume_in_context

log = get_logger("wakeq.listener")

_TIME_SLICE = 0.004
"""Handlers that never await must leave the event loop to reads and renewals this often."""
_OVERRUNS_PER_SLOT = 2
_ENDED = object()


class Runner:
    def __init__(
        self,
        chain: CallChain,
        on_room: Callable[[], None],
        on_error: OnError,
        is_loop_ending: Callable[[], bool],
    ) -> None:
        self._chain, self._on_room, self._is_loop_ending = chain, on_room, is_loop_ending
        self._concurrency = chain.options.concurrency
        self._loop, self._slots = asyncio.get_running_loop(), Tasks(on_error)
        self.waiting: deque[Entry] = deque()
        self.set_policy(self._choose_policy())
        self.busy_slots = self.finished = 0
        self._spare_slots = 0
        """Slots that count as busy, and start only if the others are slow to take the items."""
        self.overruns = 0
        """Threads that are still running a `def` handler past its timeout."""
        self.on_overrun: Callable[[Progress, asyncio.Future[None]], None] | None = None
        """For a feature that must know of such a thread, before its item fails."""
        self.paused = self._stopping = self.is_cancelled = False
        self._slice_ends = 0.0
        self._forks = forks.depth

    @property
    def capacity(self) -> int:
        """Items that can run at once."""
        return self._concurrency * self.policy.items_per_call

    @property
    def startable(self) -> int:
        """Items that are running or wait only for a slot. A short batch counts as a full one."""
        return self.busy_slots * self.policy.items_per_call + len(self.waiting)

    @property
    def is_full(self) -> bool:
        return self.paused or self.busy_slots >= self._concurrency

    def set_policy(self, policy: Policy) -> None:
        """A feature may wrap the queue's own policy, before any item is added."""
        self.policy, self._reports_done = policy, policy.needs_done

    def add(self, progress: Progress) -> None:
        self.waiting.extend(entries_of(progress))

    def start_slots(self) -> None:
        if self._stopping:
            self._release_all()
        elif not self.paused:
            self._slice_ends = self._loop.time() + _TIME_SLICE
            if slots := self.policy.calls_ready(self._concurrency - self.busy_slots):
                self.busy_slots += slots
                self._spare_slots += slots - 1
                self._slots.spawn(self._run_slot())

    def release(self, most: float, piece_size: Callable[[int], int]) -> None:
        """Give up the newest waiting items, so that they go back to the queue."""
        unstarted: defaultdict[Progress, list[int]] = defaultdict(list)
        for progress, index, _ in take_newest(self.waiting, most):
            unstarted[progress].append(index)
        for progress, indexes in unstarted.items():
            # An untouched pack goes back whole, in one request.
            size = progress.size if len(indexes) == progress.size else piece_size(len(indexes))
            progress.finish_unrun(Release(size), indexes)

    def stop(self) -> None:
        """Start nothing more, and release all that is waiting."""
        self.paused = self._stopping = True
        self._release_all()

    def resume(self) -> None:
        """Undo `stop`."""
        self._stopping = False
        self.paused = self.overruns >= _OVERRUNS_PER_SLOT * self._concurrency

    async def join(self, timeout: float) -> None:
        await self._slots.join(timeout)

    async def cancel(self) -> None:
        self.is_cancelled = True
        self._chain.cancel()
        await self._slots.cancel(1)

    def _choose_policy(self) -> Policy:
        handler = self._chain.handler
        if handler and handler.batching:
            return Batches(self.waiting, handler.batching, self.start_slots)
        if handler and handler.serial_by:
            return OnePerKey(self.waiting, self._chain, handler.serial_by)
        return OneByOne(self.waiting)

    def _release_all(self) -> None:
        self.policy.unblock_all()
        self.release(math.inf, lambda items: items)

    def _start_spare_slots(self, most: int) -> None:
        for _ in range(min(most, self._spare_slots)):
            self._spare_slots -= 1
            self._slots.spawn(self._run_slot())

    async def _run_slot(self) -> None:
        try:
            if self._chain.wants_thread:
                await self._loop.run_in_executor(self._chain.pool, self._run_on_thread)
            else:
                await self._run_on_loop()
        finally:
            self.busy_slots -= 1 + self._spare_slots
            self._spare_slots = 0
        self.start_slots()
        self._on_room()

    def _run_on_thread(self) -> None:
        chain, take, new_context = self._chain, self.policy.take, self._chain.new_context
        is_first = True
        while not self.paused:
            try:
                taken = take()
            except IndexError:
                return
            if is_first and self._spare_slots:
                # Nothing says when a thread blocks, so each that finds work asks for two more.
                call_on(self._loop, functools.partial(self._start_spare_slots, 2), new_context())
            is_first, run = False, Run(chain, taken, True)
            try:
                # On a thread the chain blocks where it would wait, so one step takes it to its end.
                context = new_context()
                if run.items and (rest := context.run(chain.start, run)):
                    context.run(next, rest.__await__(), _ENDED)
            except BaseException as error:
                self._record_failure(run, error, on_loop=False)
            else:
                self._record_success(run)

    async def _run_on_loop(self) -> None:
        chain, take, new_context = self._chain, self.policy.take, self._chain.new_context
        clock = self._loop.time
        while not self.paused:
            if clock() > self._slice_ends:
                await self._yield_to_loop()
                continue
            try:
                run = Run(chain, take(), False)
            except IndexError:
                return
            try:
                # The first step is taken here, because many calls end without waiting at all.
                context = new_context()
                if run.items and (rest := context.run(chain.start, run)):
                    steps = rest.__await__()
                    if (awaited := context.run(next, steps, _ENDED)) is not _ENDED:
                        if self._spare_slots:
                            self._start_spare_slots(self._spare_slots)
                        await resume_in_context(context, steps, awaited)
            except BaseException as error:
                self._record_failure(run, error, on_loop=True)
            else:
                self._record_success(run)

    async def _yield_to_loop(self) -> None:
        ended = self._slice_ends
        await asyncio.sleep(0)
        if self._slice_ends == ended:
            self._slice_ends = self._loop.time() + _TIME_SLICE

    def _record_success(self, run: Run) -> None:
        if forks.depth != self._forks:
            forks.exit_child(None)
        if self._reports_done:
            self.policy.done(run.taken)
        for progress, index, _ in run.entries:
            if run.outputs:
                progress.outputs[index] = run.outputs
            self.finished += 1
            progress.finish(index)

    def _record_failure(self, run: Run, error: BaseException, *, on_loop: bool) -> None:
        if forks.depth != self._forks:
            forks.exit_child(error)
        if on_loop and self._was_interrupted(error):
            error = NotRun()
        if isinstance(error, HandlerTimeout) and error.thread:
            self._wait_for_overrun(error.thread, run.taken)
        else:
            self.policy.done(run.taken)
        if self.policy.split(run.taken, run.entries, self._chain.most_halvings(run, error)):
            call_on(self._loop, self.start_slots, self._chain.new_context())
        else:
            self.finished += len(run.entries)
            self._chain.fail(run.entries, NotRun() if self.is_cancelled else error)

    def _was_interrupted(self, error: BaseException) -> bool:
        """A handler's own `CancelledError` or `SystemExit` fails its item like any other error."""
        if isinstance(error, GeneratorExit | KeyboardInterrupt):
            raise error
        loop_is_ending = isinstance(error, asyncio.CancelledError) and self._is_loop_ending()
        if self.is_cancelled or loop_is_ending:
            self.paused = self._stopping = True
            return True
        # Before Python 3.13, a failed TaskGroup leaves its task marked as being cancelled.
        task = asyncio.current_task()
        while task and task.cancelling():
            task.uncancel()
        return False

    def _wait_for_overrun(self, thread: asyncio.Future[None], taken: Sequence[Entry]) -> None:
        """A thread cannot be stopped. Its slot is reused, but its key stays taken until it ends."""
        most = _OVERRUNS_PER_SLOT * self._concurrency

        def ended(thread: object) -> None:
            self.overruns -= 1
            self.paused = self._stopping or self.overruns >= most
            self.policy.done(taken)
            self.start_slots()
            self._on_room()

        if self.on_overrun:
            self.on_overrun(taken[0][0], thread)
        self.overruns += 1
        thread.add_done_callback(ended)
        if self.overruns >= most and not self.paused:
            self.paused = True
            log.warning(
                "Queue %r waits to take more items, because %d handler threads are still running "
                "past their timeout. Give the calls that they hang in a timeout of their own",
                *(self._chain.queue.name, self.overruns),
            )
