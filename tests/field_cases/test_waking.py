"""Triggers in a bus outage, for dead letters and for shards, and a listener that cannot start."""

import asyncio

import pytest

from listener import Delivery, Listener, Reject, State
from pubsub import Queue
from pubsub.stores.base import MAX_MESSAGE_BYTES
from tests.support.virtual import virtual
from tests.support.waiting import until
from triggers import ConfigurationError, Unavailable
from triggers.channel import Channel

jobs, mails, poison = Queue("jobs", int), Queue("mails", int), Queue("jobs-poison")


@pytest.fixture
def bus_error(monkeypatch):
    """Triggers fail while this list holds an error."""
    errors, send = [], Channel.send

    async def send_or_fail(channel, event):
        if errors:
            raise errors[0]
        await send(channel, event)

    monkeypatch.setattr(Channel, "send", send_or_fail)
    return errors


async def publish_in_an_outage(world, bus_error, *, blocking=False):
    app, runs = world.listener(shutdown_timeout=1), []

    async def handle(item, delivery: Delivery):
        runs.append((item, delivery.attempt))
        await app.async_publisher.publish(mails, item)

    def handle_on_thread(item, delivery: Delivery):
        runs.append((item, delivery.attempt))
        app.publisher.publish(mails, item)

    app.on(jobs)(handle_on_thread if blocking else handle)
    await world.publisher.publish_many(jobs, range(10), pack=False)
    bus_error.append(Unavailable("down"))
    serving = world.serve(app)
    await asyncio.sleep(66)
    assert await world.store.count("jobs") == 10
    return app, runs, serving


@pytest.mark.parametrize("blocking", [False, True])
@virtual
async def test_a_handler_that_publishes_in_an_outage_runs_once(world, bus_error, blocking):
    app, runs, _ = await publish_in_an_outage(world, bus_error, blocking=blocking)
    bus_error.clear()
    await world.asleep(app)
    assert sorted(runs) == [(item, 1) for item in range(10)]
    assert len(await world.admin.peek(mails)) == 10


@virtual
async def test_a_stop_in_the_outage_puts_the_inputs_back_at_no_cost(world, bus_error):
    app, _, serving = await publish_in_an_outage(world, bus_error)
    app.stop()
    await serving
    assert [waiting.attempts for waiting in await world.admin.peek(jobs)] == [0] * 10


@virtual
async def test_an_input_whose_publish_is_never_covered_runs_again_at_no_cost(world, bus_error):
    _, runs, _ = await publish_in_an_outage(world, bus_error)
    bus_error[0] = ConfigurationError("no right to send")
    await until(lambda: len(runs) >= 20, 120)
    assert sorted(runs[10:20]) == [(item, 1) for item in range(10)]


async def reject(item):
    raise Reject


async def dead_letter_readers(world):
    worker, reader, seen = world.listener(), world.listener(), []
    worker.on(Queue("jobs"))(reject)
    reader.on(poison)(seen.append)
    await world.start(worker, reader)
    return worker, seen


@pytest.mark.parametrize("item", [1, "x" * 20 * MAX_MESSAGE_BYTES], ids=["small", "in a blob"])
@virtual
async def test_a_listener_on_the_dead_letters_wakes(world, item):
    _, seen = await dead_letter_readers(world)
    await world.publisher.publish(Queue("jobs"), item)
    await until(lambda: seen, 2)
    assert seen == [item]


@virtual
async def test_the_original_of_a_dead_letter_stays_until_its_trigger_is_sent(world, bus_error):
    worker, seen = await dead_letter_readers(world)
    await world.publisher.publish(jobs, 1, delay=2)
    bus_error.append(Unavailable("down"))
    await asyncio.sleep(100)
    assert (await world.store.count("jobs"), seen) == (1, [])
    bus_error.clear()
    await world.asleep(worker)
    assert seen == [1]


@virtual
async def test_a_listener_with_no_right_to_send_still_makes_dead_letters(world, bus_error):
    worker, _ = await dead_letter_readers(world)
    await world.publisher.publish(jobs, 1, delay=2)
    bus_error.append(ConfigurationError("no right to send"))
    await asyncio.sleep(30)
    assert await world.store.count("jobs") == 0
    assert worker[jobs].query_state().dead_letters == 1


@virtual
async def test_shards_that_prove_not_to_exist_are_forgotten(world):
    app, seen = world.listener(), []
    app.on(jobs)(seen.append)
    await world.start(app)
    await world.publisher.notify(Queue("jobs", int, shards=64))
    await world.asleep(app)
    world.requests.clear()
    await world.publisher.publish(jobs, 1)
    await world.asleep(app)
    assert {request[1] for request in world.requests} == {"jobs"}
    await world.publisher.publish_many(Queue("jobs", int, shards=8), range(2, 10), pack=False)
    await world.asleep(app)
    assert sorted(seen) == list(range(1, 10))


@virtual
async def test_a_shard_that_is_created_under_a_cover_is_not_forgotten(world):
    app, seen, wide = world.listener(), [], Queue("jobs", int, shards=3)
    app.on(jobs)(seen.append)
    await world.start(app)
    world.publisher._connection().sender(wide).force_trigger(cover=10)
    for item in range(9):  # These keep the listener counting during the cover.
        await world.publisher.publish(jobs, item)
        await asyncio.sleep(1)
    for shard in (1, 2):
        await world.store.create(wide.shard_name(shard))
    await world.store.put(wide.shard_name(2), "99", 20)
    await world.asleep(app)
    assert seen[-1] == 99


@pytest.mark.parametrize("fault", ["settings", "hook", "storage"])
@virtual
async def test_a_listener_that_fails_in_a_task_says_so_at_once(world, caplog, fault):
    app = Listener(storage="") if fault == "settings" else world.listener(create=False)
    app.on(jobs)(print)
    if fault == "hook":
        app.on_startup(lambda: 1 / 0)
    task = asyncio.create_task(app.serve())
    await until(task.done, 10)
    state = app[jobs].query_state()
    assert state.state is State.FAILED
    assert state.error.startswith(type(task.exception()).__name__)
    assert f"The listener is not running: {state.error}" in caplog.text


@virtual
async def test_a_listener_that_is_not_running_is_not_asleep(world):
    app = world.listener()
    app.on(jobs)(print)
    assert app[jobs].query_state().state is State.STOPPED
    serving = world.serve(app)
    await world.asleep(app)
    app.stop()
    await serving
    assert app[jobs].query_state().state is State.STOPPED
