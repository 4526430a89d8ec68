"""Runs waiting items, up to `concurrency` at once. A slot exists only while it has work."""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import repeat

from listener.handling.consumers import Consumers, Job
from listener.holding.held import Emitted, LeasedMessage
from listener.host import Host
from listener.rules.outcome import Excused
from triggers._runtime.tasks import Tasks

_TURN = 0.004
"""Handlers that never wait must leave the event loop to reads and renewals this often."""


class Runner:
    """Runner take from the left of `ready`, on any thread; `withdraw` takes from the right."""

    keeps_order = False

    def __init__(
        self, consumers: Consumers, concurrency: int, host: Host, on_room: Callable[[], None]
    ) -> None:
        self._consumers, self._concurrency = consumers, concurrency
        self._host, self._on_room = host, on_room
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks(host.fail)
        self._turn_ends = 0.0
        self.ready: deque[Job] = deque()
        self._take: Callable[[], Job] = self.ready.popleft
        """Gives the next job that may run, or raises `IndexError`."""
        self.active = self.finished = 0
        self.paused = self._cancelled = False

    @property
    def capacity(self) -> int:
        """Items that can run at once."""
        return self._concurrency

    @property
    def running(self) -> int:
        return self.active

    @property
    def blocked(self) -> int:
        """Items that wait for something other than a slot."""
        return 0

    @property
    def saturated(self) -> bool:
        return self.paused or self.active >= self._concurrency

    def add(self, held: LeasedMessage) -> None:
        """Queue its items. Nothing starts until `fill`."""
        self.ready.extend(zip(repeat(held), range(held.size), repeat(None)))

    def fill(self) -> None:
        if not self.paused:
            self._turn_ends = self._loop.time() + _TURN
            for _ in range(min(len(self.ready), self._concurrency - self.active)):
                self.active += 1
                self._tasks.spawn(self._occupy())

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False
        self.fill()
        self._on_room()

    def withdraw(self, most: int) -> list[Job]:
        """Take back the newest waiting items."""
        jobs: list[Job] = []
        try:
            while len(jobs) < most:
                jobs.append(self.ready.pop())
        except IndexError:
            pass
        return jobs

    def withdraw_all(self) -> list[Job]:
        return self.withdraw(len(self.ready))

    async def join(self, timeout: float) -> None:
        await self._tasks.join(timeout)

    async def cancel(self) -> None:
        self._cancelled = True
        await self._tasks.cancel(1)

    async def _occupy(self) -> None:
        try:
            await self._serve()
        finally:
            self.active -= 1
        if self.ready:
            self.fill()
        self._host.solitude.slot_freed.notify()
        self._on_room()

    async def _serve(self) -> None:
        if not self._consumers.blocking:
            await self._serve_on_loop()
        elif self.ready:
            await self._loop.run_in_executor(self._host.user_code.pool, self._serve_on_thread)

    def _serve_on_thread(self) -> None:
        take, run = self._take, self._consumers.run_blocking
        while not self.paused:
            try:
                job = take()
            except IndexError:
                return
            try:
                outputs = run(job)
            except BaseException as error:
                self._fail(job, error)
            else:
                self._finish(job, outputs)

    async def _serve_on_loop(self) -> None:
        ready, run, clock = self.ready, self._consumers.run, self._loop.time
        while ready and not self.paused:
            if clock() > self._turn_ends:
                await self._next_turn()
                continue
            try:
                job = self._take()
            except IndexError:
                return
            try:
                outputs = await run(job)
            except BaseException as error:
                self._fail(job, self._judge(error))
            else:
                self._finish(job, outputs)

    async def _next_turn(self) -> None:
        ended = self._turn_ends
        await asyncio.sleep(0)
        if self._turn_ends == ended:
            self._turn_ends = self._loop.time() + _TURN

    def _judge(self, error: BaseException) -> BaseException:
        """A handler's own `CancelledError` or `SystemExit` fails its item like any other error."""
        if isinstance(error, GeneratorExit | KeyboardInterrupt):
            raise error
        loop_is_ending = isinstance(error, asyncio.CancelledError) and self._host.is_cancelled()
        if self._cancelled or loop_is_ending:
            self.paused = True
            return Excused()
        # The task's own mark proves nothing: before Python 3.13, a failed TaskGroup leaves one.
        task = asyncio.current_task()
        while task and task.cancelling():
            task.uncancel()
        return error

    def _fail(self, job: Job, error: BaseException) -> None:
        job[0].setbacks[job[1]] = self._consumers.setback_for(job, error)
        self._finish(job, None)

    def _finish(self, job: Job, outputs: list[Emitted] | None) -> None:
        held, index, _ = job
        if outputs:
            held.outputs[index] = outputs
        self.finished += 1
        held.finish(index)
