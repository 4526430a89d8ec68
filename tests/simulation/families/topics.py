"""A subscriber that is added under load misses nothing published after it was reported live."""

import asyncio
import contextlib
import functools
import math
from typing import ClassVar

from listener import Listener
from pubsub import AsyncAdmin, PublishError, topics
from pubsub.cover import Instant
from pubsub.topics import Subscribers, Topic
from tests.simulation.family import Family
from tests.simulation.faults import Fault, near, random_fault
from triggers.errors import Unavailable

_LOAD_ENDS = 60
_LEASE = 10
_ORDERS = Topic("orders", str, id=str)


def the_cache_lasts_too_long(patch):
    patch(topics, "CACHE_TIME", 3 * topics.LIVE_AFTER)


def live_is_reported_at_once(patch):
    patch(topics, "LIVE_AFTER", 0)


def the_cache_ignores_the_wall_clock(patch):
    read = Subscribers._read

    async def read_on_one_clock(subscribers):
        await read(subscribers)
        subscribers._until = Instant(subscribers._until.monotonic, math.inf)

    patch(Subscribers, "_read", read_on_one_clock)


class TopicsFamily(Family):
    seeds = range(15)
    broken_rules: ClassVar = {
        the_cache_lasts_too_long: "stranded",
        live_is_reported_at_once: "stranded",
        the_cache_ignores_the_wall_clock: "stranded",
    }

    def __init__(self, world, rng):
        super().__init__(world, rng)
        self._live, self._owed, self._handled = [], set(), set()
        added_at = rng.uniform(15, 35)
        for name, at in ("first", 0), ("second", added_at):
            subscriber = _ORDERS.subscriber(name, shards=rng.choice((1, 1, 2)))
            add = functools.partial(self._add, subscriber)
            world.add_client(f"add {name}", add, at=at, then="closes", make=AsyncAdmin)
            make = functools.partial(self._make_listener, subscriber)
            world.add_listener(name, make, at=at + rng.choice((0, 0, 40)))

        for n in range(20):
            publish = functools.partial(self._publish, f"item {n}", rng.choice((0, 0, 0, 5)))
            world.add_client("P1", publish, at=near(rng, n * _LOAD_ENDS / 20))
        world.add_client("P2", self._stream, at=13)
        if rng.random() < 0.5:  # This publisher sleeps through the whole wait.
            world.add_fault(Fault(added_at - 0.5, rng.choice(("pause", "suspend")), "P2", lasts=16))
        for _ in range(rng.randint(0, 4)):
            at = rng.uniform(1, _LOAD_ENDS)
            world.add_fault(random_fault(rng, at, ["first", "second"], ["P1", "P2"]))

    def unfinished(self):
        return sorted(self._owed - self._handled)

    def timeout(self):
        return 400

    async def _add(self, subscriber, process, admin):
        while subscriber.subscriber_name not in self._live:
            with contextlib.suppress(Unavailable):
                await admin.add_subscriber(subscriber)
                self._live.append(subscriber.subscriber_name)
        self.world.note(process, f"reports {subscriber!r} live")

    def _copies_owed(self, item):
        return {f"{item} for {name}" for name in self._live}

    async def _publish(self, item, delay, process, publisher):
        owed = self._copies_owed(item)
        with contextlib.suppress(PublishError):
            await publisher.publish(_ORDERS, item, delay=delay)
            self._owed |= owed

    async def _stream(self, process, publisher):
        owed = set()

        async def source():
            for n in range(30):
                owed.update(self._copies_owed(f"streamed {n}"))
                yield f"streamed {n}"
                await asyncio.sleep(1.5)

        with contextlib.suppress(PublishError):
            await publisher.publish_many(_ORDERS, source())
            self._owed |= owed

    def _make_listener(self, subscriber, process, **settings):
        app = Listener(max_idle=1, min_interval=1, **settings)

        @app.on(subscriber, lease=_LEASE)
        async def handle(item):
            self._handled.add(f"{item} for {subscriber.subscriber_name}")

        return app


FAMILY = TopicsFamily
