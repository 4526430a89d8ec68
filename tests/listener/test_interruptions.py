"""Cancellations, stops and signals that come at awkward moments."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import threading

import pytest

from listener import Listener
from pubsub import Admin, Publisher, Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers import Unavailable

jobs, results = Queue("jobs", int), Queue("results", int)


async def fails_in_a_task_group(item):
    async def child():
        await asyncio.sleep(1)
        raise ValueError

    # Before Python 3.13 this leaves the task marked as being cancelled.
    async with asyncio.TaskGroup() as group:
        group.create_task(child())


async def cancels_its_own_task(item):
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


@pytest.mark.parametrize("declare", [Listener.on, Listener.on_batch])
@pytest.mark.parametrize("handler", [fails_in_a_task_group, cancels_its_own_task])
@virtual
async def test_a_cancellation_from_within_a_handler_fails_its_item(world, declare, handler):
    app = world.listener()
    declare(app, jobs, max_attempts=2, concurrency=1)(handler)
    await world.start(app)
    await world.publisher.publish_many(jobs, range(3))
    await asyncio.sleep(100)
    assert [letter.attempts for letter in await world.admin.dead_letters(jobs)] == [2, 2, 2]


@virtual
async def test_a_handler_that_ends_after_the_stop_deletes_no_input_whose_output_is_unstored(world):
    app, release = world.listener(shutdown_timeout=0), asyncio.Event()

    async def tap(operation, args, call):
        if args[0] == "results":
            raise Unavailable("503")
        return await call()

    @app.on(jobs, output=results)
    async def handle(item):
        while item and not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):  # As a thread would.
                await release.wait()
        return None if item else item

    @app.on_shutdown
    async def close():
        release.set()
        await asyncio.sleep(5)

    await world.publisher.publish_many(jobs, [0, 1])
    world.tap, serving = tap, world.serve(app)
    await asyncio.sleep(1)
    app.stop()
    await serving
    await asyncio.sleep(60)
    assert b"0" in [item.body for item in await world.admin.peek(jobs)]


@virtual
async def test_cancelling_a_shutdown_releases_the_items_and_leaves_no_task(world):
    app = world.listener()

    @app.on(jobs)
    async def handle(item):
        await asyncio.sleep(3600)

    await world.publisher.publish(jobs, 1)
    tasks, serving = asyncio.all_tasks(), world.serve(app)
    await asyncio.sleep(1)
    app.stop()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(serving, 2)
    assert asyncio.all_tasks() <= tasks
    assert len(await world.admin.peek(jobs)) == 1


def test_a_loop_that_ends_under_a_listener_releases_its_items_at_no_cost(tmp_path):
    app, running = Listener(storage=tmp_path, shutdown_timeout=600), threading.Event()

    @app.on(jobs, max_attempts=1)
    async def handle(item):
        running.set()
        await asyncio.sleep(3600)

    async def main():
        serving = asyncio.create_task(app.serve())
        await until(running.is_set)
        return serving

    with Publisher(storage=tmp_path) as publisher, Admin(storage=tmp_path) as admin:
        publisher.publish_many(jobs, range(3))
        thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
        thread.start()
        thread.join(15)
        assert not thread.is_alive()
        assert len(admin.peek(jobs)) == 3


@virtual
async def test_a_stop_gives_a_startup_hook_no_longer_than_a_handler(world):
    app = world.listener(shutdown_timeout=7)
    app.on(jobs)(print)

    @app.on_startup
    async def connect():
        await asyncio.sleep(3600)

    serving = world.serve(app)
    await asyncio.sleep(100)
    began = now()
    app.stop()
    await serving
    assert now() - began == pytest.approx(7, abs=0.5)
    assert world.requests == []


@virtual
async def test_a_stop_ends_the_narrowing_of_a_batch(world):
    app, calls = world.listener(), []

    @app.on_batch(jobs, max_attempts=1)
    async def handle(items):
        calls.append(items)
        await asyncio.sleep(2)
        raise ConnectionError

    await world.publisher.publish_many(jobs, range(8))
    serving = world.serve(app)
    await asyncio.sleep(1)
    app.stop()
    await serving
    assert len(calls) == 1
    assert len(await world.admin.peek(jobs)) == 8


FORKING = """
import multiprocessing, sys, time
from listener import Listener
from pubsub import Queue

jobs, results = Queue("jobs", int), Queue("results", int)
app, fork = Listener(storage=sys.argv[1]), multiprocessing.get_context("fork")

def publishes(ready):
    app.publisher.publish(results, 1)
    ready.set()
    time.sleep(30)

@app.on(jobs)
def handle(item):
    ready = fork.Event()
    child = fork.Process(target=publishes, args=[ready])
    child.start()
    print(ready.wait(10))
    child.terminate()
    child.join(10)
    print(child.exitcode)
    child.kill()
    app.stop()

app.publisher.publish(jobs, 1)
app.run()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has threads")
def test_a_child_forked_by_a_handler_can_publish_and_be_terminated(tmp_path):
    command = [sys.executable, "-c", FORKING, str(tmp_path)]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert ran.stdout.split() == ["True", "-15"]


@virtual
async def test_a_def_generator_that_waits_on_its_outputs_ends_with_the_listener(world):
    app, ended = world.listener(shutdown_timeout=0), threading.Event()

    async def tap(operation, args, call):
        if args[0] == "results":
            await asyncio.sleep(0.05)
        return await call()

    @app.on(jobs, output=results, max_attempts=1)
    def stream(item):
        try:
            app.stop()
            yield from itertools.count()
        finally:
            ended.set()

    await world.publisher.publish(jobs, 1)
    world.tap = tap
    await app.serve()
    world.requests.clear()
    assert await asyncio.to_thread(ended.wait, 30)  # The thread takes real time.
    assert world.requests == []
    assert len(await world.admin.peek(jobs)) == 1
