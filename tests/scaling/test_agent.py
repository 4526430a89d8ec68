"""The agent, with real listeners as its instances, on virtual time."""

import asyncio
import contextvars
import random
import threading
from asyncio import sleep

import pytest

from listener import Listener, Retry
from listener.scaling import Agent, Callback, DrainPolicy
from pubsub import Queue, Topic
from tests.scaling.rig import Rig, on_virtual_time
from triggers._runtime.clock import monotonic
from triggers.errors import ConfigurationError, Unavailable


@pytest.fixture
def rig():
    return Rig()


@on_virtual_time
async def test_an_idle_agent_starts_nothing_and_makes_no_request(rig):
    await rig.start_agent()
    rig.requests.clear()
    await sleep(3600)
    assert not rig.requests
    assert not rig.asked


@on_virtual_time
async def test_it_adds_a_subscriber_with_no_instance_and_scales_for_the_topics_items(rig):
    topic = Topic("orders", float)
    rig.queue = topic.subscriber("billing")
    await rig.start_agent()
    assert [(each.name, each.live) for each in await rig.admin.subscribers(topic)] == [
        ("billing", True)
    ]
    rig.requests.clear()
    await sleep(3600)
    assert not rig.requests and not rig.asked
    await rig.publisher.publish(topic, 0.0)
    await sleep(30)
    assert rig.history == [1, 0] and len(rig.done) == 1


@on_virtual_time
async def test_the_first_instance_is_asked_for_on_the_trigger_alone(rig):
    await rig.start_agent()
    rig.faults.update(count=Unavailable("down"), peek=Unavailable("down"))
    published = monotonic()
    await rig.publish()
    await sleep(0.01)
    assert rig.asked == [(published, 1)]


@on_virtual_time
async def test_it_returns_to_zero_after_the_cooldown_and_sleeps_again(rig):
    await rig.start_agent()
    await rig.publish()
    await sleep(30)
    assert rig.history == [1, 0]
    assert 10 <= rig.asked[-1][0] - rig.done[0] < 13
    assert rig.requests.keys() <= {"peek", "count", "create", "scan", "get"}
    rig.requests.clear()
    await sleep(600)
    assert not rig.requests


@pytest.mark.parametrize(("pack", "shards"), [(True, 1), (False, 1), (False, 4)])
@on_virtual_time
async def test_a_backlog_spreads_up_to_the_cap_without_flapping(rig, pack, shards):
    rig.queue, rig.handling = Queue("jobs", float, shards=shards), {"concurrency": 2}
    await rig.start_agent(maximum=6)
    await rig.publish_many([2.0] * 200, pack=pack)
    await sleep(120)
    peak = rig.history.index(6)
    assert rig.history == sorted(rig.history[:peak]) + sorted(rig.history[peak:], reverse=True)
    assert (len(rig.done), rig.history[-1], max(rig.history)) == (200, 0, 6)
    assert not rig.stopped_under_work


@pytest.mark.parametrize("retires", [True, False])
@on_virtual_time
async def test_a_steady_load_pins_a_bursts_instances_only_if_they_cannot_retire(rig, retires):
    attempts = []
    rig.retires, rig.handling = retires, {"concurrency": 2}
    rig.before_each = lambda delivery: attempts.append(delivery.id)
    await rig.start_agent(maximum=6)
    await rig.publish_many([2.0] * 100, pack=False)
    await rig.publish_many([90.0] * 6, pack=False)
    for _ in range(400):
        await rig.publish(1.5)
        await sleep(1)
    assert (max(rig.history), rig.history[-1]) == (6, 1 if retires else 6)
    await sleep(30)
    assert (len(rig.done), len(attempts), rig.history[-1]) == (506, 506, 0)


@on_virtual_time
async def test_a_step_down_that_a_steady_load_undid_is_not_soon_taken_again(rig):
    rig.retires, rig.handling = True, {"concurrency": 2}
    await rig.start_agent(maximum=6, cooldown=30)
    await rig.publish_many([2.0] * 100)
    for _ in range(1000):  # Work for three and a half instances.
        await rig.publish(3.5)
        await sleep(0.5)
    assert (rig.history.count(3), rig.history[-1]) == (1, 4)


@on_virtual_time
async def test_a_retiring_worker_takes_nothing_new_and_a_stop_begins_its_timeout(rig):
    app = rig.app(rig.storage)
    serving = asyncio.create_task(app.serve())
    await rig.publish(9000.0)
    await sleep(5)
    app.retire()
    await sleep(1)
    await rig.publish()
    await sleep(100)
    assert (rig.running, rig.done, serving.done()) == (1, [], False)
    store, _ = rig.storage.connect()
    assert len(await store.peek("jobs", 32)) == 1
    app.stop()
    await asyncio.wait_for(serving, 2)
    assert len(await store.peek("jobs", 32)) == 2


@on_virtual_time
async def test_one_item_gets_one_instance_however_slowly_it_starts(rig):
    rig.start_up = 90
    await rig.start_agent()
    await rig.publish()
    await sleep(150)
    assert rig.history == [1, 0]


@pytest.mark.parametrize("warm", [False, True])
@on_virtual_time
async def test_a_handler_that_outlasts_the_cooldown_completes(rig, warm):
    await rig.start_agent()
    if warm:  # Then the worker may lease the item before the agent can see it.
        await rig.publish()
        await sleep(5)
    await rig.publish(600.0)
    await sleep(640)
    assert (len(rig.done), rig.history, rig.stopped_under_work) == (1 + warm, [1, 0], 0)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("agent_first", [True, False])
@on_virtual_time
async def test_a_thousand_items_delayed_an_hour_start_nothing_until_due(rig, agent_first, pack):
    if agent_first:
        await rig.start_agent()
    await rig.publish_many([0.0] * 1000, delay=3600, pack=pack)
    due = monotonic() + 3600
    if not agent_first:
        await rig.start_agent()
    await sleep(3700)
    assert due - 1 <= rig.asked[0][0] <= due + 2
    assert (len(rig.done), rig.history[-1]) == (1000, 0)


@pytest.mark.parametrize("when", ["before the agent", "earlier", "just before", "while warm"])
@on_virtual_time
async def test_delayed_work_does_not_keep_an_instance_that_other_work_started(rig, when):
    async def stream():
        for _ in range(50):
            await rig.publish(delay=3600)
            await sleep(0.01)

    if when == "before the agent":
        await stream()
    await rig.start_agent()
    if when in ("earlier", "just before"):
        await stream()
        await sleep(60 * (when == "earlier"))
    await rig.publish(40.0)
    if when == "while warm":
        await sleep(43)
        await stream()
    await sleep(90)
    assert (len(rig.done), rig.history, rig.stopped_under_work) == (1, [1, 0], 0)


@on_virtual_time
async def test_delayed_work_that_falls_due_under_a_warm_worker_is_not_cut_short(rig):
    await rig.start_agent()
    await rig.publish(300.0, delay=8)
    await rig.publish()
    await sleep(350)
    assert (len(rig.done), rig.history, rig.stopped_under_work) == (2, [1, 0], 0)


@on_virtual_time
async def test_a_dead_workers_lease_running_out_starts_a_worker(rig):
    await rig.publish()
    store, _ = rig.storage.connect()
    await store.lease("jobs", 1, 100)
    await rig.start_agent()
    await sleep(160)
    assert 100 <= rig.asked[0][0] <= 131
    assert (len(rig.done), rig.history) == (1, [1, 0])


@pytest.mark.parametrize(
    ("records", "wait", "max_hold", "history"),
    [
        (True, 300, None, [1, 0, 1, 0]),
        (True, 60, None, [1, 0]),
        (False, 300, None, [1, 0]),
        (False, 300, 20, [1, 0, 1, 0]),
    ],
)
@on_virtual_time
async def test_a_retry_keeps_its_instance_only_if_it_waits_in_the_queue(
    rig, records, wait, max_hold, history
):
    def fail_once(delivery):
        if delivery.attempt == 1:
            raise Retry(after=wait)

    rig.before_each, rig.records = fail_once, records
    await rig.start_agent(max_hold=max_hold)
    await rig.publish()
    await sleep(380)
    assert (len(rig.done), rig.history) == (1, history)


@on_virtual_time
async def test_a_restarted_agent_leaves_running_instances_alone_until_their_work_is_done(rig):
    await rig.scale(3)
    await rig.publish(200.0)
    await sleep(5)
    await rig.start_agent(maximum=2)
    await sleep(230)
    assert (len(rig.done), rig.history, rig.stopped_under_work) == (1, [3, 1, 0], 0)


@on_virtual_time
async def test_a_warm_reserve_is_kept_at_no_cost_in_requests(rig):
    await rig.start_agent(minimum=2)
    await rig.publish()
    await sleep(30)
    rig.requests.clear()
    await sleep(600)
    assert (rig.history, len(rig.done), rig.requests) == ([2], 1, {})


@on_virtual_time
async def test_a_threshold_holds_work_back_but_only_for_the_longest_wait(rig):
    await rig.start_agent(policy=DrainPolicy(threshold=10, max_wait=120))
    began = monotonic()
    await rig.publish_many([0.0] * 9)
    await sleep(200)
    assert 120 <= rig.asked[0][0] - began < 122
    await rig.publish_many([0.0] * 9)
    await sleep(5)
    assert rig.history == [1, 0]
    await rig.publish()
    await sleep(1)
    assert rig.history == [1, 0, 1]


@on_virtual_time
async def test_a_polled_queue_gets_a_worker_for_work_that_no_trigger_told_of(rig):
    rig.handling = {"poll": 60}
    await rig.start_agent()
    store, _ = rig.storage.connect()
    await store.put("jobs", "100.0")
    await sleep(200)
    assert (len(rig.done), rig.history, rig.stopped_under_work) == (1, [1, 0], 0)


@on_virtual_time
async def test_it_does_not_scale_in_while_it_cannot_count(rig):
    await rig.start_agent()
    await rig.publish()
    await sleep(5)
    rig.faults["count"] = Unavailable("down")
    await sleep(100)
    assert rig.history == [1]
    rig.faults.clear()
    await sleep(5)
    assert rig.history == [1, 0]


@on_virtual_time
async def test_a_failing_target_is_reported_without_its_key_and_tried_again(rig, caplog):
    failures = [RuntimeError("refused AccountKey=hunter2")] * 3

    async def scale(instances):
        if failures:
            raise failures.pop()
        await rig.scale(instances)

    await rig.start_agent(scale)
    await rig.publish()
    await sleep(40)
    assert (len(rig.done), rig.history) == (1, [1, 0])
    assert caplog.text.count("could not scale to 1") == 3
    assert "hunter2" not in caplog.text


@on_virtual_time
async def test_nothing_is_scaled_until_the_target_says_what_it_has(rig, caplog):
    answers = [4, "four", None]

    async def current():
        return answers.pop()

    await rig.publish(100.0)
    await rig.start_agent(current=current)
    assert (rig.history, caplog.text.count("must give a whole number")) == ([], 2)


@on_virtual_time
async def test_a_target_that_hangs_is_asked_again(rig):
    hangs = [asyncio.Event()]

    async def scale(instances):
        await (hangs.pop().wait() if hangs else rig.scale(instances))

    await rig.start_agent(scale)
    await rig.publish()
    await sleep(200)
    assert (len(rig.done), rig.history) == (1, [1, 0])


@pytest.mark.parametrize("policy", [lambda backlog: 1 // 0, lambda backlog: "many"])
@on_virtual_time
async def test_a_failing_policy_is_reported_once_and_work_still_gets_a_worker(rig, policy, caplog):
    await rig.start_agent(policy=policy)
    await rig.publish()
    await sleep(30)
    assert (len(rig.done), rig.history) == (1, [1, 0])
    assert caplog.text.count("The policy failed") == 1


@pytest.mark.parametrize("seed", range(6))
@on_virtual_time
async def test_any_mix_of_work_is_finished_and_none_is_stopped_while_it_runs(rig, seed):
    chance, items = random.Random(seed), 0
    rig.handling = {"concurrency": 4}
    await rig.start_agent(maximum=4, cooldown=chance.choice([0, 3]))
    for _ in range(15):
        batch = [chance.choice([0.0, 0.0, 2.0, 25.0]) for _ in range(chance.choice([1, 1, 12]))]
        delay = chance.choice([0, 0, 5, 70])
        await rig.publish_many(batch, delay=delay, pack=chance.random() < 0.5)
        items += len(batch)
        await sleep(chance.choice([0, 0.2, 4, 40]))
    await sleep(300)
    assert (len(rig.done), rig.history[-1], rig.stopped_under_work) == (items, 0, 0)


async def test_an_app_with_no_queue_is_refused(rig):
    with pytest.raises(ConfigurationError, match="no queue"):
        await Agent(Listener(storage=rig.storage, bus=rig.bus), Callback(print)).serve()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"maximum": 0}, "maximum"),
        ({"minimum": 3, "maximum": 2}, "minimum"),
        ({"cooldown": -1}, "cooldown"),
        ({"policy": DrainPolicy}, "policy"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Agent(Listener(), Callback(print), **options)


@on_virtual_time
async def test_each_call_of_users_code_gets_a_fresh_copy_of_the_starting_context(rig):
    tenant, seen = contextvars.ContextVar("tenant"), []

    def policy(backlog):
        seen.append(("policy", tenant.get(None)))
        tenant.set("left by the policy")
        return backlog.ready

    async def scale(instances):
        seen.append(("scale", tenant.get(None)))
        tenant.set("left by the callback")

    agent = Agent(rig.app(rig.storage), Callback(scale), policy=policy)
    tenant.set("at the start")
    serving = asyncio.create_task(agent.serve())
    for _ in range(2):
        await rig.publish()
        await sleep(15)
    agent.stop()
    await serving
    assert agent.instances == 2
    assert set(seen) == {("policy", "at the start"), ("scale", "at the start")}


async def test_a_callback_that_timed_out_cannot_take_effect_after_a_later_one():
    started, release, applied = threading.Event(), threading.Event(), []

    def scale(instances):
        if instances == 1:
            started.set()
            release.wait(30)
        applied.append(instances)

    target = Callback(scale)
    first = asyncio.create_task(target.scale(1))
    await asyncio.to_thread(started.wait, 30)
    first.cancel()
    second = asyncio.create_task(target.scale(2))
    await asyncio.wait([second], timeout=0.1)
    release.set()
    await second
    assert applied == [1, 2]
