"""Starting and stopping."""

import asyncio

import pytest

from listener import Delivery, Listener
from pubsub import Queue, QueueNotFound
from tests.support.virtual import now, virtual
from triggers import ConfigurationError

jobs = Queue("jobs", int)


def slow_app(world, seconds, done, **options):
    app = world.listener(**options)

    @app.on(jobs, concurrency=2, max_attempts=1)
    async def handle(item, delivery: Delivery):
        await asyncio.sleep(seconds)
        done.append((item, delivery.attempt))

    return app


@pytest.mark.parametrize("how", ["stop", "cancel"])
@virtual
async def test_stopping_finishes_running_items_and_releases_the_rest_at_once(world, how):
    done = []
    app = slow_app(world, 10, done)
    serving = world.serve(app)
    await world.asleep(app)
    await world.publisher.publish_many(jobs, range(10))
    await asyncio.sleep(0.1)
    app.stop() if how == "stop" else serving.cancel()
    await asyncio.sleep(0.01)
    assert [int(item.body) for item in await world.admin.peek(jobs)] == list(range(2, 10))
    await asyncio.wait([serving])
    assert sorted(done) == [(0, 1), (1, 1)]  # They end at the same moment.
    assert await world.store.count("jobs") == 1


@virtual
async def test_handlers_cut_off_by_the_timeout_lose_no_attempt(world):
    await world.publisher.publish_many(jobs, range(2))
    done = []
    for _ in range(6):
        app = slow_app(world, 3600, done, shutdown_timeout=7)
        serving = world.serve(app)
        await asyncio.sleep(1)
        began = now()
        app.stop()
        await serving
        assert now() - began == pytest.approx(7, abs=0.5)
    await world.start(slow_app(world, 0, done))
    assert sorted(done) == [(0, 1), (1, 1)]


@virtual
async def test_what_a_read_brings_after_stop_is_released_unrun(world):
    async def tap(operation, args, call):
        await asyncio.sleep(1)
        return await call()

    await world.publisher.publish(jobs, 1)
    world.tap, done = tap, []
    app = slow_app(world, 0, done)
    serving = world.serve(app)
    await asyncio.sleep(0.5)
    app.stop()
    await serving
    assert done == []
    assert len(await world.admin.peek(jobs)) == 1


@virtual
async def test_hooks_surround_the_handlers_and_nothing_is_left_running(world):
    app, order = world.listener(), []

    @app.on_startup
    async def connect():
        await asyncio.sleep(5)
        order.append("open")

    app.on_shutdown(lambda: order.append("close database"))
    app.on_shutdown(lambda: 1 / 0)
    app.on_shutdown(lambda: order.append("close cache"))
    app.on(jobs)(order.append)
    await world.publisher.publish(jobs, 1)
    tasks = asyncio.all_tasks()
    serving = world.serve(app)
    await world.asleep(app)
    app.stop()
    await serving
    assert order == ["open", 1, "close cache", "close database"]
    assert asyncio.all_tasks() <= tasks


@virtual
async def test_a_failing_startup_hook_prevents_any_read(world):
    app = slow_app(world, 0, [])
    app.on_startup(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await app.serve()
    assert world.requests == []


@virtual
async def test_a_permanent_fault_ends_serve_and_reaches_observers(world):
    class Observer:
        on_next = print

        def on_error(self, error):
            heard.append(error)

    await world.records.create()
    app, heard = world.listener(create=False), []
    app[jobs].subscribe(Observer())
    with pytest.raises(QueueNotFound, match="wakeq provision") as raised:
        await app.serve()
    assert heard == [raised.value]


@virtual
async def test_a_stop_that_comes_before_the_start_is_not_lost_and_it_can_serve_again(world):
    done = []
    app = slow_app(world, 0, done)
    app.stop()
    await app.serve()
    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert done == [(1, 1)]
    with pytest.raises(RuntimeError, match="already running"):
        await app.serve()


def test_settings_are_needed_only_to_run():
    app = Listener()
    app.on(jobs)(print)
    with pytest.raises(ConfigurationError, match="WAKEQ_STORAGE"):
        app.run()


def test_a_listener_with_nothing_to_do_says_so(tmp_path):
    with pytest.raises(ConfigurationError, match=r"@app\.on"):
        Listener(storage=tmp_path).run()


@virtual
async def test_a_permanent_fault_while_settling_leaves_the_item_in_its_queue(world):
    await world.publisher.publish_many(jobs, [0, 1])
    await world.records.create()
    app = world.listener(create=False)
    app.on(jobs, max_attempts=1)(lambda item: 1 / item)
    with pytest.raises(QueueNotFound, match="jobs-poison"):
        await app.serve()
    await asyncio.sleep(31)
    assert b"0" in [item.body for item in await world.admin.peek(jobs)]
