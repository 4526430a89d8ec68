"""What a stream of single items costs in requests and credits, and how long its items wait."""

import asyncio
from collections import Counter

import pytest

from pubsub import Queue
from tests.simulation.streams import FLEET, STANDARD_CREDITS, Load, estimated_requests, measure
from tests.support.virtual import virtual

_RATES = (1 / 60, 0.09, 0.5, 1, 2.5, 5, 20, 100)
_LOADS = [
    Load(rate, listeners, shards, publishers, arrivals)
    for rate in _RATES
    for listeners in (1, 10)
    for shards, publishers, arrivals in ((64, 1, "even"), (1, 1, "random"), (64, 5, "random"))
]


@pytest.mark.parametrize("load", _LOADS, ids=lambda load: "{:.2g}-{}-{}-{}-{}".format(*load))
def test_a_stream_is_quick_and_costs_little_more_than_polling_and_what_was_estimated(load):
    seconds = min(3600, max(3, 300 / load.rate))
    measured = measure(load, seconds, settle=35 if load.rate < 20 else 12)
    load = load._replace(rate=measured.items)
    assert measured.requests < load.polling * (1 if load.rate < 0.1 else 1.5)
    assert measured.p95 < 0.15
    assert estimated_requests(load) == pytest.approx(measured.requests, rel=0.25)


@pytest.mark.parametrize(("serves_all", "arrivals"), [(False, "even"), (True, "random")])
def test_100_publishers_and_20_listeners_use_under_half_of_the_credits(serves_all, arrivals):
    load = FLEET._replace(serves_all=serves_all, arrivals=arrivals)
    measured = measure(load, 10, settle=20)
    assert measured.items == pytest.approx(100, rel=0.1)
    assert measured.credits < STANDARD_CREDITS / 2
    assert measured.not_announced == 0
    assert measured.requests < 1.5 * load.polling


@virtual
async def test_listeners_that_lost_a_quick_stream_still_share_the_slow_items_that_follow(world):
    jobs, apps = Queue("jobs", int), [world.listener() for _ in range(4)]
    slow_by_listener = Counter()

    def handler_of(app):
        async def handle(seconds):
            if seconds:
                slow_by_listener[app] += 1
                await asyncio.sleep(seconds)

        return handle

    for app in apps:
        app.on(jobs, concurrency=2)(handler_of(app))
    await world.start(*apps)
    for seconds in [0] * 200 + [60] * 8:
        await world.publisher.publish(jobs, seconds)
        await asyncio.sleep(0.25)
    await asyncio.sleep(3)
    assert list(slow_by_listener.values()) == [2] * 4
