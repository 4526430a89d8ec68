"""The agent with timers, schedules and paused queues, on virtual time."""

from asyncio import sleep
from collections import Counter

import pytest

from listener import Retry
from listener.scaling import Agent, Callback, DrainPolicy
from pubsub import Queue
from pubsub.connection import Connection
from pubsub.settings import read_settings
from tests.scaling.rig import Rig, on_virtual_time
from triggers._runtime.clock import monotonic
from triggers.errors import ConfigurationError, Unavailable

HOUR, DAY = 3600, 86_400


@pytest.fixture
def rig():
    rig = Rig()
    rig.faults["commit"] = ConfigurationError("The agent may only read records")
    return rig


async def until_next_tick(rig):
    connection = Connection(read_settings(storage=rig.storage, bus="none"), Counter())
    status = await connection.timers(Queue("ticks")).status()
    await connection.close()
    return status.tick_in


@on_virtual_time
async def test_a_long_delay_a_retry_and_a_schedule_hold_no_instance_and_cost_no_request(rig):
    def fail_once(delivery):
        if delivery.attempt == 1 and not rig.done:
            raise Retry(after=HOUR)

    rig.before_each, rig.schedule = fail_once, "0 2 * * *"
    await rig.start_agent()
    await sleep(await until_next_tick(rig) + 100)
    began = monotonic()
    await rig.publish(delay=30 * DAY)
    await rig.publish()
    await sleep(60)
    asked = len(rig.asked)
    rig.requests.clear()
    await sleep(HOUR - 65)
    assert (rig.history[-1], len(rig.asked), rig.requests) == (0, asked, {})
    await sleep(30 * DAY)
    assert [at - began for at in rig.done] == pytest.approx([HOUR, 30 * DAY], abs=3)
    assert (len(rig.ticks), rig.history[-1]) == (31, 0)
    assert all(0 <= (ran - due).total_seconds() < 2 for due, ran in rig.ticks)


@on_virtual_time
async def test_a_worker_is_started_to_store_a_new_or_changed_schedule_but_not_a_stored_one(rig):
    for schedule, starts in ("0 2 29 2 *", 1), ("0 2 29 2 *", 1), ("0 3 29 2 *", 2):
        rig.schedule = schedule
        await rig.start_agent()
        await sleep(60)
        await rig.stop_agent()
        assert rig.history == [1, 0] * starts
        assert schedule in (await rig.admin.scheduled(Queue("ticks"))).schedule


@on_virtual_time
async def test_it_wakes_for_the_schedule_of_workers_that_are_newer_than_itself(rig):
    rig.schedule = "0 2 29 2 *"
    await rig.start_agent()
    await sleep(60)
    rig.schedule = "0 * * * *"
    await rig.publish()
    await sleep(60)
    await sleep(await until_next_tick(rig) + 2 * HOUR + 60)
    assert len(rig.ticks) >= 3 and rig.history[-1] == 0


@on_virtual_time
async def test_a_schedule_that_was_removed_from_the_code_starts_nothing(rig):
    rig.schedule = "0 * * * *"
    await rig.start_agent()
    await sleep(60)
    await rig.stop_agent()
    rig.schedule, asked = None, len(rig.asked)
    await rig.start_agent()
    await sleep(DAY)
    assert len(rig.asked) == asked


@on_virtual_time
async def test_a_due_timer_waits_for_a_threshold_no_longer_than_an_item(rig):
    await rig.start_agent(policy=DrainPolicy(threshold=10, max_wait=120))
    began = monotonic()
    await rig.publish(delay=100)
    await sleep(300)
    assert 220 <= rig.asked[0][0] - began < 223
    assert (len(rig.done), rig.history) == (1, [1, 0])


@pytest.mark.parametrize("agent_first", [True, False])
@on_virtual_time
async def test_a_paused_queue_gets_no_instance_and_costs_no_request_until_resumed(rig, agent_first):
    if agent_first:
        await rig.start_agent()
    await rig.admin.pause(rig.queue)
    await rig.publish_many([0.0] * 50, pack=False)
    await rig.publish(delay=100)
    if not agent_first:
        await rig.start_agent()
    await sleep(20)
    rig.requests.clear()
    await rig.publish()
    await sleep(HOUR)
    assert (rig.history, rig.requests) == ([], {})
    await rig.admin.resume(rig.queue)
    await sleep(60)
    assert (len(rig.done), rig.history) == (52, [1, 0])


@pytest.mark.parametrize(("running", "waiting"), [(200.0, 5), (2.0, 100)])
@on_virtual_time
async def test_a_queue_that_is_paused_under_load_finishes_and_goes_to_zero(rig, running, waiting):
    await rig.start_agent()
    await rig.publish(running)
    await sleep(1)
    await rig.admin.pause(rig.queue)
    await sleep(1)
    await rig.publish_many([0.0] * waiting, pack=False)
    await sleep(running + 20)
    assert (len(rig.done), rig.history, rig.stopped_under_work) == (1, [1, 0], 0)


@on_virtual_time
async def test_a_timer_that_falls_due_while_the_table_is_down_runs_once_it_is_back(rig):
    await rig.start_agent()
    await rig.publish(delay=100)
    await sleep(50)
    rig.faults["scan"] = Unavailable("down")
    await sleep(200)
    del rig.faults["scan"]
    await sleep(40)
    assert (len(rig.done), rig.history) == (1, [1, 0])


@on_virtual_time
async def test_a_schedule_with_records_off_is_refused_by_name(rig):
    rig.schedule, rig.records = "0 2 * * *", False
    with pytest.raises(ConfigurationError, match="schedule 'ticks' needs records"):
        await Agent(rig.app(rig.storage), Callback(print)).serve()
