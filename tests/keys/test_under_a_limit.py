"""Keys behind a busy `Limit`: what they cost, and that they still use it fully and fairly."""

import asyncio

import pytest

from pubsub import Limit
from tests.keys.helpers import hooks, recording, rows
from tests.support.virtual import now, virtual
from tests.support.waiting import until

WHOLE_QUEUE, BY_PARTNER = Limit(rate=10), Limit(rate=10, by=lambda hook: "partner")


@pytest.mark.parametrize("limit", [WHOLE_QUEUE, BY_PARTNER])
@pytest.mark.parametrize(("keys", "each"), [(30, 20), (200, 3), (600, 1)])
@virtual
async def test_a_backlog_of_keys_fills_the_rate_with_few_requests(world, limit, keys, each):
    app, runs = recording(world, limit=limit)
    await world.start(app)
    began, items = now(), [(str(key), n) for n in range(each) for key in range(keys)]
    await world.publisher.publish_many(hooks, items)
    await until(lambda: len(runs) == len(items), timeout=300)
    assert now() - began < 1.05 * len(items) / 10
    await world.asleep(app)
    assert sorted(runs, key=lambda run: int(run[0])) == sorted(items, key=lambda run: int(run[0]))
    assert len(world.requests) < 1.5 * len(items)


@virtual
async def test_a_turn_uses_about_a_second_of_the_rate(world):
    app, runs = recording(world, limit=WHOLE_QUEUE)
    await world.start(app)
    await world.publisher.publish_many(hooks, [(str(n % 50), n) for n in range(5000)])
    await asyncio.sleep(3)
    await world.publisher.publish(hooks, ("new", 0))
    await until(lambda: ("new", 0) in runs, timeout=300)
    assert runs.index(("new", 0)) < 30 + 50 * 15


@virtual
async def test_a_stop_saves_at_once_the_keys_that_wait_to_share_a_commit(world):
    app, runs = recording(world, limit=WHOLE_QUEUE)
    serving = world.serve(app)
    await world.publisher.publish_many(hooks, [(str(key), 0) for key in range(40)])
    await until(lambda: len(runs) == 25)
    began = now()
    app.stop()
    await serving
    assert now() - began < 1
    assert len(await rows(world)) == 40 - len(runs)
