"""The agent starts no more instances than a limit can use."""

import asyncio

import pytest

from pubsub.limits import Limit
from tests.scaling.rig import Rig, on_virtual_time


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize(
    ("limit", "takes", "start_up", "fewest", "most"),
    [
        (Limit(concurrency=5), 1.0, 0.5, 3, 3),
        (Limit(rate=5), 0.1, 10, 1, 1),
        (Limit(rate=1, per=20), 0.1, 10, 1, 1),
        (Limit(rate=5), 1.0, 0.5, 3, 4),
        (Limit(concurrency=1, by=str), None, 0.5, 8, 8),
    ],
)
@on_virtual_time
async def test_a_backlog_gets_what_its_limit_can_use(rig, limit, takes, start_up, fewest, most):
    rig.start_up = start_up
    rig.handling = {"limit": limit, "concurrency": 2}
    await rig.start_agent(maximum=8)
    await rig.publish_many([takes or 2 + n / 1000 for n in range(500)], pack=False)
    await asyncio.sleep(45)
    assert fewest <= max(rig.history) <= most
