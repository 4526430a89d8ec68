"""Healthy items start soon, beside suspects, hung handlers and another queue's backlog."""

import asyncio
import contextlib
import functools
from typing import ClassVar

from listener import Listener
from listener.consumer import Consumer
from listener.isolation import CrashIsolation
from pubsub import Queue
from tests.simulation.family import Family
from tests.simulation.faults import Fault

_LEASE = 5
_STARTS_WITHIN = 8
_CONCURRENCY = 8
"""More than the troubled items of a scenario, so that each queue but "busy" has a free slot."""


def other_work_waits_for_suspects(patch):
    slot, has_room, running = CrashIsolation.slot, Consumer.has_room, []

    @contextlib.asynccontextmanager
    async def exclusive_slot(isolation, *args):
        async with slot(isolation, *args) as alone:
            running.append(isolation)
            try:
                yield alone
            finally:
                running.remove(isolation)

    patch(CrashIsolation, "slot", exclusive_slot)
    patch(Consumer, "has_room", lambda one: one._isolation not in running and has_room(one))


def a_running_handler_stops_reads(patch):
    has_room = Consumer.has_room
    patch(Consumer, "has_room", lambda one: not one.is_busy() and has_room(one))


def queues_take_turns(patch):
    has_room = Consumer.has_room

    def if_no_other_queue_runs(one):
        return has_room(one) and (one.is_busy() or not one._isolation._is_anything_running())

    patch(Consumer, "has_room", if_no_other_queue_runs)


class FairnessFamily(Family):
    seeds = range(15)
    broken_rules: ClassVar = {
        other_work_waits_for_suspects: "starved",
        a_running_handler_stops_reads: "starved",
        queues_take_turns: "starved",
    }

    def __init__(self, world, rng):
        super().__init__(world, rng)
        self._max_attempts = rng.choice((1, 2, 5))
        format = rng.choice(("wakeq", "wakeq", "json"))
        world.note(None, f"{format} format, max_attempts {self._max_attempts}")
        troubled, healthy, busy = self._queues = [
            Queue(name, str, format=format) for name in ("troubled", "healthy", "busy")
        ]
        self._unfinished, self._started = set(), set()
        world.add_listener("L1", self._make_listener)

        # The listener is killed each time that these have come back, which makes them suspects.
        natures = rng.choices(("hung", "hung", "slow", "killer"), k=rng.randint(1, 4))
        names = [f"{nature} {n}" for n, nature in enumerate(natures)]
        self._publish(troubled, names, at=1, pack=rng.random() < 0.5)
        kills = rng.randint(0, 3)
        for n in range(kills):
            world.add_fault(Fault(4 + n * (_LEASE + 4), "kill", "L1", lasts=0.5))
        calm = 6 + kills * (_LEASE + 4)
        if rng.random() < 0.3:
            self._publish(busy, [f"slow {n}" for n in range(10, 30)], at=calm, pack=True)
        for n in range(4):
            queue = rng.choice((troubled, healthy))
            self._publish(queue, [f"healthy {n}"], at=calm + rng.uniform(0, 15))
        self._hangs_until = calm + 17 + _STARTS_WITHIN

    def unfinished(self):
        return sorted(self._unfinished)

    def timeout(self):
        return 1000

    def _publish(self, queue, names, *, at, pack=False):
        async def publish(process, publisher):
            self._unfinished.update(names)
            listener = self.world.running.get("L1")
            await publisher.publish_many(queue, names, pack=pack and queue.format == "wakeq")
            if listener and names[0].startswith("healthy"):
                self.world.schedule(_STARTS_WITHIN, self._check_started, names[0], listener)

        self.world.add_client("P1", publish, at=at)

    def _check_started(self, name, listener):
        if listener.alive and name not in self._started:
            self.world.violate("starved", f"{name} has waited {_STARTS_WITHIN} s by a free slot")

    def _make_listener(self, process, **settings):
        app = Listener(max_idle=1, min_interval=1, **settings)
        options = {"concurrency": _CONCURRENCY, "lease": _LEASE, "max_attempts": self._max_attempts}
        for queue in self._queues:
            app.on(queue, **options)(functools.partial(self._handle, process))

        @app.on_dead_letter
        async def finish(letter):
            self._unfinished.discard(self._queues[0].codec.decode(letter.body))

        return app

    async def _handle(self, process, name):
        self.world.note(process, f"starts {name}")
        self._started.add(name)
        if name.startswith("killer"):
            await self.world.crash(process, name)
        elif name.startswith("hung"):
            await asyncio.sleep(self._hangs_until - self.world.loop.now)
        elif name.startswith("slow"):
            await asyncio.sleep(10)
        self._unfinished.discard(name)


FAMILY = FairnessFamily
