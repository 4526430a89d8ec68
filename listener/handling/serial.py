"""Runner for `serial_by`: items that share a key wait on that key's fiber."""

import operator
import time
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from listener.fibers import LoopFiber
from listener.handling.consumers import Consumers, Job, Overran
from listener.holding.held import Emitted
from listener.host import Host
from listener.runner import Runner

_LOCK_RETRY = 0.001


class SerialSlots(Runner):
    """One item at a time owns a key, so a hot key takes one slot.

    A key is in `_lanes` only while it is owned. Items that find it so become tasks of its fiber,
    which is paused until the owner has finished, and then sends the next to the back of `ready`.
    A key that nothing waits for needs no fiber.
    """

    keeps_order = True

    def __init__(
        self,
        consumers: Consumers,
        concurrency: int,
        host: Host,
        on_room: Callable[[], None],
        key_of: Callable[[Any], Hashable],
    ) -> None:
        super().__init__(consumers, concurrency, host, on_room)
        self._key_of = key_of
        self._lanes: dict[Hashable, LoopFiber | None] = {}
        self._lock = Lock()
        self._blocked = 0
        self._take = self._take_unless_key_is_busy

    @property
    def blocked(self) -> int:
        return self._blocked

    def withdraw_all(self) -> list[Job]:
        with self._lock:
            self.paused = True
            for lane in self._lanes.values():
                while lane is not None and lane.queued:
                    lane.resume()
            return super().withdraw_all()

    def _take_unless_key_is_busy(self) -> Job:
        lanes = self._lanes
        # Under the lock from the taking to the claiming, or a later item could get in between.
        self._acquire()
        try:
            while True:
                held, index, parsed = job = self.ready.popleft()
                if parsed:
                    return job
                try:
                    item = self._consumers.item_of(job)
                    key = self._key_of(item)
                    busy = key in lanes
                except Exception as error:
                    self._fail(job, error)
                    continue
                if not busy:
                    lanes[key] = None
                    return held, index, (item, key)
                if (lane := lanes[key]) is None:
                    lane = lanes[key] = LoopFiber(dispatch=operator.call)
                    lane.pause()
                self._blocked += 1
                lane.enqueue(self._admit, lane, (held, index, (item, key)))
        finally:
            self._lock.release()

    def _acquire(self) -> None:
        # Threads that queue on a lock go on handing it round, and the GIL with it, for every item.
        while not self._lock.acquire(False):
            time.sleep(_LOCK_RETRY)

    def _admit(self, lane: LoopFiber, job: Job) -> None:
        lane.pause()
        self._blocked -= 1
        self.ready.append(job)

    def _fail(self, job: Job, error: BaseException) -> None:
        if not isinstance(error, Overran):
            return super()._fail(job, error)
        # The key stays taken for as long as the handler's thread runs.
        error.thread.add_done_callback(lambda _: self._release_late(job))
        return super()._fail((job[0], job[1], None), error)

    def _finish(self, job: Job, outputs: list[Emitted] | None) -> None:
        self._release(job)
        Runner._finish(self, job, outputs)

    def _release_late(self, job: Job) -> None:
        self._release(job)
        self.fill()

    def _release(self, job: Job) -> None:
        if parsed := job[2]:
            self._acquire()
            try:
                lane = self._lanes.pop(parsed[1])
                if lane is not None and lane.queued:
                    self._lanes[parsed[1]] = lane
                    lane.resume()
            finally:
                self._lock.release()
