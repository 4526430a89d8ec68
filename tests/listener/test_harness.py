"""The test kit."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from listener import Delivery, Listener, Retry
from listener.testing import Harness
from pubsub import InvalidItem, Queue

jobs, results = Queue("jobs", int), Queue("results", int)


def doubling():
    app = Listener(storage="not a setting")
    app.on(jobs, output=results)(lambda item: item * 2)
    return app


def test_it_ignores_the_environment_and_shows_outputs(monkeypatch):
    monkeypatch.setenv("WAKEQ_BUS", "nonsense")
    with Harness(doubling()) as harness:
        harness.publish_many(jobs, range(1, 4))
        harness.drain()
        assert sorted(harness.outputs(results)) == [2, 4, 6]


async def test_it_works_inside_an_async_test_and_more_than_once():
    app = doubling()
    for item in (1, 2):
        with Harness(app) as harness:
            harness.publish(jobs, item)
            harness.drain()
            assert harness.outputs(results) == [item * 2]


def test_advance_runs_what_falls_due_and_no_more():
    app, seen = Listener(), []

    @app.on(jobs)
    def slowly(item):
        time.sleep(0.05)
        seen.append(item)

    with Harness(app) as harness:
        harness.publish(jobs, 1, delay=timedelta(days=6))
        harness.advance(timedelta(days=6, seconds=-2))
        assert seen == []
        harness.advance(3)
        assert seen == [1]


def test_drain_passes_through_delays_retries_and_later_stages():
    app, seen = doubling(), []

    @app.on(results)
    async def second_stage(item, delivery: Delivery):
        if delivery.attempt < 3:
            raise Retry(after=3600)
        seen.append(item)

    with Harness(app) as harness:
        harness.publish(jobs, 1, delay=60)
        harness.drain()
        assert seen == harness.outputs(results) == [2]
        assert harness.now >= 7260


def test_a_handlers_exception_surfaces_in_the_test():
    app = Listener()
    app.on(jobs)(lambda item: 1 / item)
    with Harness(app) as harness:
        harness.publish(jobs, 0)
        with pytest.raises(ZeroDivisionError):
            harness.drain()


def test_failures_can_run_their_course_to_the_dead_letters():
    app = Listener()
    app.on(jobs, max_attempts=3)(lambda item: 1 / item)
    with Harness(app, raise_errors=False) as harness:
        harness.publish_many(jobs, [0, 1])
        harness.drain()
        assert [letter.body for letter in harness.dead_letters(jobs)] == [b"0"]
        assert len(harness.errors) == 3
        assert harness.redrive(jobs) == 1


def test_deliver_twice_repeats_every_item_under_one_id():
    app, texts, ids = Listener(), Queue("texts", str), Counter()

    @app.on(texts)
    async def handle(text, delivery: Delivery):
        ids[delivery.id] += 1

    with Harness(app, deliver_twice=True) as harness:
        harness.publish_many(texts, ["a", "b", "c" * 2_000_000])
        harness.drain()
        assert list(ids.values()) == [2, 2, 2]
        assert harness.dead_letters(texts) == []


def test_work_that_never_ends_is_an_error():
    app = Listener()

    @app.on(jobs, max_attempts=10**6)
    async def never(item):
        raise Retry(after=60)

    with Harness(app) as harness:
        harness.publish(jobs, 1)
        with pytest.raises(TimeoutError, match="jobs"):
            harness.drain(limit=600)


def test_a_failing_startup_hook_surfaces():
    app = doubling()
    app.on_startup(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Harness(app)


def test_the_test_itself_may_use_the_apps_publisher():
    app = doubling()
    with Harness(app) as harness:
        app.publisher.publish(jobs, 1, delay=60)
        app.publisher.publish_many(jobs, [2, 3])
        app.publisher.notify(jobs)
        with pytest.raises(InvalidItem):
            app.publisher.publish(jobs, "one")
        assert harness.now < 1
        harness.drain()
        assert sorted(harness.outputs(results)) == [2, 4, 6]


def test_so_may_its_other_threads_and_its_handlers_while_the_harness_runs():
    app = Listener()
    app.on(jobs)(lambda item: app.publisher.publish(results, item) and None)
    with Harness(app) as harness, ThreadPoolExecutor(4) as threads:
        published = threads.map(lambda n: app.publisher.publish(jobs, n), range(20))
        harness.advance(10)
        assert len(set(published)) == 20
        harness.drain()
        assert sorted(harness.outputs(results)) == list(range(20))


async def test_an_async_test_may_use_either_of_the_apps_publishers():
    app = doubling()
    with Harness(app) as harness:
        await app.async_publisher.publish(jobs, 1)
        app.publisher.publish(jobs, 2)
        harness.drain()
        assert sorted(harness.outputs(results)) == [2, 4]


@pytest.mark.parametrize(("format", "item"), [("text", "page 7.pdf"), ("bytes", b"\x00\xff")])
def test_outputs_are_read_in_their_queues_format(format, item):
    bare = Queue("bare", type(item), format=format)
    with Harness(doubling()) as harness:
        harness.publish(bare, item)
        assert harness.outputs(bare) == [item]


@pytest.mark.parametrize(("format", "item"), [("text", "47e9\n1"), ("bytes", b"\xff\n1")])
@pytest.mark.parametrize("delay", [0, 3600])
def test_outputs_reads_text_and_bytes_also_while_they_wait(format, item, delay):
    queue = Queue("plain", type(item), format=format)
    with Harness(doubling(), deliver_twice=True) as harness:
        harness.publish(queue, item, delay=delay)
        assert harness.outputs(queue) == [item]


def test_drain_passes_a_long_timer_but_waits_for_no_tick_or_paused_queue():
    app, times, start = Listener(), [], datetime(2030, 1, 1, tzinfo=UTC)
    app.on(jobs)(lambda item: times.append(app.now()))
    app.cron("yearly", "0 0 1 1 *")(times.append)
    with Harness(app, start=start) as harness:
        harness.publish(jobs, 1, at=start + timedelta(days=15))
        harness.pause(jobs)
        harness.drain()
        assert harness.now < 1
        assert len(harness.scheduled(jobs).items) == 1
        harness.resume(jobs)
        harness.drain()
    assert [round((time - start).total_seconds()) for time in times] == [15 * 86_400]


def test_drain_passes_through_all_the_default_retries():
    app = Listener()
    app.on(jobs)(lambda item: 1 / item)
    with Harness(app, raise_errors=False) as harness:
        harness.publish(jobs, 0)
        harness.drain()
        assert [letter.attempts for letter in harness.dead_letters(jobs)] == [25]
