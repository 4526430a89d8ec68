"""Slots for `serial_by`: items that share a key wait on that key's fiber."""

import operator
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from listener.fibers import LoopFiber
from listener.handling.consumers import Consumers, Job, Overran
from listener.handling.slots import Slots
from listener.holding.held import Emitted, Held
from listener.host import Host


class SerialSlots(Slots):
    """Each key has at most one item ready or running, so a hot key takes one slot.

    A key is in `_lanes` only while it has such an item. Later ones are tasks of its fiber, which
    is paused until the one before has finished; a key that nothing waits for needs no fiber.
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

    @property
    def blocked(self) -> int:
        return self._blocked

    def add(self, held: Held) -> None:
        lanes, item_of = self._lanes, self._consumers.item_of
        for index in range(held.size):
            try:
                item = item_of((held, index, None))
                key = self._key_of(item)
                hash(key)
            except Exception as error:
                held.set_back(self._consumers.setback_for((held, index, None), error), [index])
                continue
            job = held, index, (item, key)
            with self._lock:
                if key not in lanes:
                    lanes[key] = None
                    self.ready.append(job)
                    continue
                if (lane := lanes[key]) is None:
                    lane = lanes[key] = LoopFiber(dispatch=operator.call)
                    lane.pause()
                self._blocked += 1
                lane.enqueue(self._admit, lane, job)

    def withdraw_all(self) -> list[Job]:
        with self._lock:
            self.paused = True
            for lane in self._lanes.values():
                while lane is not None and lane.queued:
                    lane.resume()
        return super().withdraw_all()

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
        Slots._finish(self, job, outputs)

    def _release_late(self, job: Job) -> None:
        self._release(job)
        self.fill()

    def _release(self, job: Job) -> None:
        if parsed := job[2]:
            with self._lock:
                lane = self._lanes[parsed[1]]
                if lane is not None and lane.queued:
                    lane.resume()
                else:
                    del self._lanes[parsed[1]]
