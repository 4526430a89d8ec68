"""Faults that the simulation found, each cut down to a case that needs no seed."""

import asyncio

from listener import Defer, State
from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers.errors import Unavailable


@virtual
async def test_a_listener_is_not_asleep_while_it_runs_an_item_whose_lease_it_lost(world):
    jobs, app = Queue("jobs", int), world.listener(max_idle=1)
    may_finish = asyncio.Event()

    @app.on(jobs, lease=5)
    async def handle(item: int):
        await may_finish.wait()

    await world.start(app)
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(1)
    await world.store.clear("jobs")
    await asyncio.sleep(20)
    state = app[jobs].query_state().state
    may_finish.set()
    assert state is State.WATCHING
    await world.asleep(app, timeout=10)


@virtual
async def test_an_item_that_runs_alone_keeps_its_key_after_losing_its_lease(world):
    jobs, app = Queue("jobs", int), world.listener()
    events = []

    @app.on(jobs, lease=5, max_attempts=1, serial_by=lambda item: "one key")
    async def handle(item: int):
        events.append(f"start {item}")
        await asyncio.sleep(20)
        events.append(f"end {item}")

    await world.publisher.publish(jobs, 1)
    await world.store.lease("jobs", 1, 1)  # A lease that runs out makes it a suspect.
    world.serve(app)
    await until(lambda: events, 10)
    await world.store.clear("jobs")
    await world.publisher.publish(jobs, 2)
    await world.asleep(app)
    assert events == ["start 1", "end 1", "start 2", "end 2"]


def _appending_to(handled):
    async def handle(item: str):
        handled.append(item)

    return handle


async def _put_after_a_crash(world, queue, item):
    await world.publisher.publish(queue, item)
    await world.store.lease(queue.name, 1, 1)
    await asyncio.sleep(2)


@virtual
async def test_a_hung_suspect_in_a_bare_format_does_not_stop_its_queue(world):
    jobs, app = Queue("jobs", str, format="json"), world.listener()
    started = []

    @app.on(jobs, max_attempts=1)
    async def handle(item: str):
        started.append(item)
        await asyncio.sleep(3600 if item == "hung" else 0)

    await _put_after_a_crash(world, jobs, "hung")
    world.serve(app)
    await until(lambda: started, 10)
    await world.publisher.publish(jobs, "healthy")
    await asyncio.sleep(10)
    assert started == ["hung", "healthy"]


@virtual
async def test_a_hung_suspect_does_not_hold_up_another_queues_suspect_for_ever(world):
    stuck, healthy, app = Queue("stuck", str), Queue("healthy", str), world.listener()
    started = []

    async def handle(item: str):
        started.append(item)
        await asyncio.sleep(3600 if item == "hung" else 0)

    app.on(stuck, max_attempts=1)(handle)
    app.on(healthy, max_attempts=1)(handle)
    await _put_after_a_crash(world, stuck, "hung")
    world.serve(app)
    await until(lambda: started, 10)
    await _put_after_a_crash(world, healthy, "sound")
    await asyncio.sleep(600)
    assert started == ["hung", "sound"]


@virtual
async def test_a_suspect_that_never_ran_is_not_blamed_for_the_next_ones_crash(world):
    jobs, app = Queue("jobs", str), world.listener(shutdown_timeout=0)
    crashed, handled = asyncio.Event(), []

    @app.on(jobs, max_attempts=1, lease=5)
    async def handle(item: str):
        if item == "killer":
            crashed.set()
            await asyncio.sleep(3600)
        handled.append(item)

    async def lose_the_first_notes_answer(operation, args, call):
        if crashed.is_set():  # Nothing that a dead process asks for takes effect.
            raise Unavailable("the process is dead")
        answer = await call()
        if operation == "update" and len(world.made("update")) == 1:
            raise Unavailable("the answer was lost")
        return answer

    for item in ("sound", "killer"):
        await world.publisher.publish(jobs, item)
    await world.store.lease("jobs", 2, 1)
    await asyncio.sleep(2)
    world.tap = lose_the_first_notes_answer
    serving = world.serve(app)
    await crashed.wait()
    app.stop()
    await serving
    successor = world.listener(storage=world.memory)
    successor.on(jobs, max_attempts=1, lease=5)(_appending_to(handled))
    await world.start(successor)
    assert "sound" in handled


@virtual
async def test_an_expiring_item_that_must_run_again_outlasts_a_long_outage_of_storage(world):
    jobs, app, handled = Queue("jobs", str), world.listener(), []

    @app.on(jobs, lease=5)
    async def handle(item: str):
        handled.append(item)
        if len(handled) == 1:
            raise Defer(1)

    await world.publisher.publish(jobs, "expiring")
    outage_ends = now() + 90

    async def expire_after_the_first_read(operation, args, call):
        if operation.startswith("put") and now() < outage_ends:
            raise Unavailable("storage is down")
        answer = await call()
        if operation == "lease" and answer and now() < outage_ends:
            await world.store.clear("jobs")
            return [message._replace(expires_in=1) for message in answer]
        return answer

    world.tap = expire_after_the_first_read
    await world.start(app)
    await asyncio.sleep(150)
    assert handled == ["expiring", "expiring"]


@virtual
async def test_a_line_of_bare_suspects_does_not_hold_up_a_healthy_item(world):
    jobs, app = Queue("jobs", str, format="json"), world.listener()
    started = []

    @app.on(jobs, max_attempts=1)
    async def handle(item: str):
        started.append(item)
        await asyncio.sleep(3600 if item == "hung" else 0)

    await world.publisher.publish_many(jobs, ["hung"] * 10)
    await world.store.lease("jobs", 10, 1)
    await asyncio.sleep(2)
    await world.publisher.publish(jobs, "healthy")
    world.serve(app)
    await asyncio.sleep(10)
    assert started == ["hung", "healthy"]
