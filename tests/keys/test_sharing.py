"""Keys under a limit, and under the agent."""

import asyncio
from itertools import pairwise

import pytest

from pubsub import Queue
from pubsub.limits import Limit
from tests.keys.helpers import hooks, recording
from tests.scaling.rig import Rig, on_virtual_time
from tests.support.virtual import now, virtual
from tests.support.waiting import until


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize("keys", [1, 300])
@virtual
async def test_a_rate_is_kept_and_used_while_each_key_stays_in_order(world, keys):
    apps, runs = [world.listener() for _ in range(2)], []
    for app in apps:

        @app.on(hooks, limit=Limit(rate=20))
        async def handle(item):
            runs.append((now(), *item))

    await world.start(*apps)
    await world.publisher.publish_many(hooks, [(str(n % keys), n) for n in range(600)])
    await world.asleep(*apps)
    assert len(runs) == 600
    assert 28 < runs[-1][0] - runs[0][0] < 35
    by_key = sorted(runs, key=lambda run: run[1])
    assert all(one[2] < two[2] for one, two in pairwise(by_key) if one[1] == two[1])


@virtual
async def test_many_keys_that_wait_for_one_value_of_a_limit_hold_up_no_other(world):
    app, runs = recording(world, limit=Limit(rate=2, by=lambda item: item[0][0]), concurrency=4)
    await world.start(app)
    await world.publisher.publish_many(hooks, [(f"busy{n}", 0) for n in range(200)])
    await asyncio.sleep(10)
    began = now()
    await world.publisher.publish(hooks, ("quiet", 0))
    await until(lambda: ("quiet", 0) in runs)
    assert now() - began < 2
    await until(lambda: len(runs) == 201, 200)


@pytest.mark.parametrize(("keys", "scales_out"), [(1, False), (200, True)])
@on_virtual_time
async def test_the_agent_scales_for_keys_and_not_for_their_items(rig, keys, scales_out):
    rig.queue = Queue("jobs", float, key=lambda seconds: str(seconds))
    rig.handling = {"concurrency": 1}
    await rig.start_agent(maximum=5)
    await rig.publish_many(1 + n % keys / 1000 for n in range(400))
    await until(lambda: len(rig.done) == 400, 600)
    await asyncio.sleep(120)
    assert (max(rig.history) > 1) == scales_out
    assert rig.history[-1] == 0
