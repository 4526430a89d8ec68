"""Handlers that keep the event loop from running."""

import asyncio
import sys

from listener.lag import LoopLag
from pubsub import Queue
from tests.support.virtual import virtual
from tests.support.waiting import until

jobs = Queue("jobs", int)


def test_cpu_bound_handlers_in_every_slot_lose_no_lease(azure, listen, publisher, queue):
    """They wait for I/O first, so that all have started before the loop lags."""
    holder = listen(lease=12).wait_asleep()
    items = ({"n": n, "wait": 1, "compute": 15} for n in range(32))
    publisher.publish_many(queue, items, pack=False)
    holder.wait_for("started", 32)
    rival = listen(lease=12)
    holder.wait_for("done", 32)
    assert holder.wait_asleep().state()["lost_leases"] == 0
    assert rival.records("started") == []
    assert "The event loop lags" in holder.log


@virtual
async def test_a_lease_that_a_blocking_async_handler_loses_is_blamed_on_the_lag(world, caplog):
    app, interval = world.listener(), sys.getswitchinterval()

    @app.on(jobs)
    async def block(item):
        asyncio.get_running_loop().now += 40
        await world.store.clear("jobs")  # As if another listener had handled it meanwhile.

    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await until(lambda: app[jobs].query_state().lost_leases, 100)
    await world.asleep(app)
    assert "The event loop lags by 39." in caplog.text
    assert "may run again: the event loop lagged" in caplog.text
    assert sys.getswitchinterval() == interval


def test_turns_are_short_only_while_some_queue_has_leases_at_risk():
    first, second, usual = LoopLag("first", 30), LoopLag("second", 30), sys.getswitchinterval()
    first.observe(100, lag=0.5, held_since=99)
    assert sys.getswitchinterval() == usual
    for queue in (first, second):
        queue.observe(100, lag=0.5, held_since=90)
    first.end()
    assert sys.getswitchinterval() < usual
    second.observe(200, lag=0, held_since=90)
    assert sys.getswitchinterval() == usual
