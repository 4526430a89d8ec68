"""Keys beside delays, outputs, large items, repairs, and programs that do not know of them."""

import asyncio
import contextlib
import os

import pytest

from listener import Delivery, Listener, Reject
from listener.testing import Harness
from pubsub import Admin, AsyncPublisher, InvalidItem, JobFailed, Publisher, PublishError, Queue
from pubsub.stores.base import Write
from tests.keys.helpers import hooks, recording, rows, without_key
from tests.support.virtual import virtual
from tests.support.waiting import until
from triggers import ConfigurationError, Unavailable

files = Queue("files", tuple[str, str], key=lambda file: file[0])


async def blobs(world):
    return [blob async for blob in world.blobs.scan("files")]


@pytest.mark.parametrize("delay", [5, 500])
@virtual
async def test_a_delayed_item_joins_the_back_of_its_key_when_it_is_due(world, delay):
    app, runs = recording(world, seconds=delay)
    await world.start(app)
    await world.publisher.publish(hooks, ("a", 9), delay=delay)
    await world.publisher.publish_many(hooks, [("a", n) for n in range(3)])
    await asyncio.sleep(4 * delay + 10)
    await world.asleep(app)
    assert runs == [("a", 0), ("a", 1), ("a", 2), ("a", 9)]
    assert app[hooks].query_state().handled == 4


@virtual
async def test_outputs_keep_their_order_and_headers_from_one_keyed_queue_to_the_next(world):
    app, seen = world.listener(), []
    second = Queue("second", tuple[str, int], key=lambda item: item[0])

    @app.on(hooks, output=second)
    async def first(item):
        await asyncio.sleep(0.3)
        return item

    @app.on(second)
    async def last(item, delivery: Delivery):
        seen.append((item[1], delivery.headers["n"]))

    await world.start(app)
    await asyncio.gather(
        *[world.publisher.publish(hooks, ("a", n), headers={"n": str(n)}) for n in range(12)]
    )
    await world.asleep(app)
    assert seen == [(n, str(n)) for n in range(12)]


@pytest.mark.parametrize("delay", [0, 5])
@virtual
async def test_large_items_keep_their_place_and_leave_no_blob(world, delay):
    app, runs = recording(world, files)
    items = [("a", os.urandom(size).hex()) for size in (1, 200_000, 200_000, 2)]
    await world.publisher.publish_many(files, items, delay=delay)
    assert len(await blobs(world)) == 2
    await world.start(app)
    assert sorted(runs) == sorted(items) if delay else runs == items
    assert await blobs(world) == []


@virtual
async def test_clear_orphans_spares_the_blob_of_a_key_that_waits(world):
    app = world.listener()

    @app.on(files, retry_delay=3600)
    async def handle(item):
        raise OSError("down")

    await world.publisher.publish(files, ("a", os.urandom(200_000).hex()))
    await world.start(app)
    assert await world.admin.clear_orphans(Queue("files"), older_than=0) == 0
    await world.admin.purge(Queue("files"))
    assert await world.admin.clear_orphans(Queue("files"), older_than=0) == 1


@pytest.mark.parametrize("declared", [hooks, without_key])
@virtual
async def test_a_redriven_item_waits_behind_its_key(world, declared):
    app, runs = world.listener(), []

    @app.on(hooks)
    async def handle(item):
        runs.append(item[1])
        if runs == [0]:
            raise Reject
        await asyncio.sleep(10)

    await world.start(app)
    await world.publisher.publish_many(hooks, [("a", n) for n in range(3)])
    await until(lambda: len(runs) == 2)
    assert await world.admin.redrive(declared) == 1
    await asyncio.sleep(5)
    assert runs == [0, 1]
    await world.asleep(app)
    assert runs == [0, 1, 2, 0]


@pytest.mark.parametrize("declared", [hooks, without_key])
@virtual
async def test_an_admin_counts_lists_and_purges_keys(world, declared):
    admin = world.admin
    await world.publisher.publish_many(hooks, [("a", n) for n in range(2500)] + [("b", 0)])
    depth = await admin.depth(declared)
    assert (depth.items, depth.keys) == (2501, 2)
    busiest = await admin.busiest_keys(declared, limit=1)
    assert [(key.key, key.items, key.running) for key in busiest] == [("a", 2500, False)]
    assert all(hooks.codec.decode(item.body) for item in await admin.peek(declared, 5))
    assert len(await admin.peek(declared, 5)) == 5
    await admin.purge(declared)
    assert (await admin.depth(declared)).items == 0
    assert await rows(world) == []
    app, runs = recording(world)
    await world.publisher.publish(hooks, ("a", 1))
    await world.start(app)
    assert runs == [("a", 1)]


@virtual
async def test_a_key_that_waits_for_a_retry_shows_in_depth_and_not_as_an_item(world):
    app = world.listener()

    @app.on(hooks, retry_delay=3600)
    async def handle(item):
        raise OSError("down")

    await world.publisher.publish_many(hooks, [("a", n) for n in range(3)])
    await world.start(app)
    assert (await world.admin.depth(without_key)).items == 3
    assert (await world.admin.scheduled(hooks)).items == []
    [key] = await world.admin.busiest_keys(hooks)
    assert key.attempts == 1
    assert 2000 < key.waits_for <= 3600


@virtual
async def test_a_purge_during_a_run_ends_the_key_and_later_items_still_run(world):
    app, runs = recording(world, seconds=10)
    await world.start(app)
    await world.publisher.publish_many(hooks, [("a", n) for n in range(5)])
    await until(lambda: runs)
    await world.admin.purge(hooks)
    await world.asleep(app)
    await world.publisher.publish(hooks, ("a", 9))
    await world.asleep(app)
    assert runs == [("a", 0), ("a", 9)]
    assert await rows(world) == []


@virtual
async def test_a_key_whose_turn_was_deleted_by_hand_gets_it_back(world):
    app, runs = recording(world, seconds=2)
    await world.start(app)
    await world.publisher.publish_many(hooks, [("a", 0), ("a", 1)])
    await until(lambda: runs)
    await world.admin.pause(hooks)
    await asyncio.sleep(10)
    await world.store.clear("hooks")
    await world.admin.resume(hooks)
    await asyncio.sleep(3700)
    assert runs == [("a", 0)]
    await world.publisher.publish(hooks, ("a", 2))
    await world.asleep(app)
    assert runs == [("a", 0), ("a", 1), ("a", 2)]


@virtual
async def test_items_from_a_publisher_without_the_key_still_run_one_at_a_time(world):
    app, runs = recording(world, seconds=5)
    await world.start(app)
    await world.publisher.publish_many(without_key, [("a", 0), ("b", 0), ("a", 1)])
    await asyncio.sleep(3)
    assert sorted(runs) == [("a", 0), ("b", 0)]
    await world.asleep(app)
    assert runs[2:] == [("a", 1)]


@virtual
async def test_a_listener_without_the_key_keeps_the_order(world):
    app, runs = recording(world, without_key, seconds=5)
    await world.start(app)
    await world.publisher.publish_many(hooks, [("a", 0), ("a", 1)])
    await asyncio.sleep(3)
    assert runs == [("a", 0)]
    await world.asleep(app)
    assert runs == [("a", 0), ("a", 1)]


@virtual
async def test_a_listener_without_records_leaves_turns_alone(world):
    blind, seen = world.listener(records=False), []
    blind.on(Queue("hooks"))(lambda item: seen.append(item))
    await world.publisher.publish(hooks, ("a", 0))
    serving = world.serve(blind)
    await asyncio.sleep(5)
    blind.stop()
    await serving
    app, runs = recording(world)
    await world.start(app)
    assert (seen, runs) == ([], [("a", 0)])


@virtual
async def test_an_item_with_no_key_is_refused_alone(world):
    queue = Queue("odd", key=lambda item: item["key"])
    items = [{"key": "a"}, {}, {"key": 5}]
    results = await asyncio.gather(
        *[world.publisher.publish(queue, item) for item in items], return_exceptions=True
    )
    assert [type(result) for result in results] == [str, InvalidItem, InvalidItem]
    assert "key= failed on it: KeyError" in str(results[1])
    assert "must give a str, not int" in str(results[2])
    assert (await world.admin.depth(queue)).items == 1


@virtual
async def test_an_item_that_arrives_with_no_key_becomes_a_dead_letter(world):
    app, runs = recording(world, Queue("odd", key=lambda item: item["key"]), max_attempts=2)
    await world.publisher.publish_many(Queue("odd"), [{}, {"key": "a"}])
    await world.start(app)
    [letter] = await world.admin.dead_letters(Queue("odd"))
    assert (runs, letter.body) == ([{"key": "a"}], b"{}")
    assert "key= failed" in letter.reason


@virtual
async def test_a_damaged_row_is_a_dead_letter_and_its_key_goes_on(world):
    for n in range(3):
        await world.publisher.publish(hooks, ("a", n))
    partition = world.made("table-commit")[-1][1]
    await world.records.commit(partition, [Write((await rows(world))[1].key, b"wakeq:1:zlib:?")])
    app, runs = recording(world)
    await world.start(app)
    [letter] = await world.admin.dead_letters(hooks)
    assert (runs, letter.body) == ([("a", 0), ("a", 2)], b"wakeq:1:zlib:?")


@virtual
async def test_a_commit_whose_answer_is_lost_stores_its_items_once(world):
    answered = set()

    async def lose_first_answers(operation, args, call):
        result = await call()
        if operation == "table-commit" and args[1][0] not in answered:
            answered.add(args[1][0])
            raise Unavailable("no answer")
        return result

    world.tap = lose_first_answers
    app, runs = recording(world, seconds=0.4)
    for n in range(6):
        await world.publisher.publish(hooks, ("a", n))
    await world.start(app)
    assert runs == [("a", n) for n in range(6)]


@virtual
async def test_a_publish_that_could_not_put_its_turn_sticks_no_key(world):
    async def refuse_puts(operation, args, call):
        if operation == "put":
            raise Unavailable("down")
        return await call()

    app, runs = recording(world)
    await world.start(app)
    world.tap = refuse_puts
    with pytest.raises(PublishError):
        await world.publisher.publish(hooks, ("a", 0))
    del world.tap
    await world.publisher.publish(hooks, ("a", 1))
    await world.asleep(app)
    assert runs == [("a", 0), ("a", 1)]


@virtual
async def test_keys_share_requests(world):
    app, runs = recording(world)
    await world.publisher.publish_many(hooks, [(str(n % 200), n) for n in range(10_000)])
    world.serve(app)
    await world.asleep(app)
    assert len(runs) == 10_000
    assert len(world.requests) < 1000


@virtual
async def test_a_queue_with_no_key_asks_for_no_key_rows(world):
    app, runs = recording(world, without_key)
    await world.start(app)
    await world.publisher.publish(without_key, ("a", 0))
    await world.asleep(app)
    assert runs
    assert not [request for request in world.requests if request[0].startswith("table")]


@virtual
async def test_a_key_needs_records(world):
    async with AsyncPublisher(**world.settings, records=False) as publisher:
        with pytest.raises(ConfigurationError, match="key= of queue 'hooks' needs records"):
            await publisher.publish(hooks, ("a", 0))
    app = world.listener(records=False)
    app.on(hooks)(lambda item: None)
    with pytest.raises(ConfigurationError, match="key= of queue 'hooks' needs records"):
        await app.serve()


@pytest.mark.parametrize(
    ("declare", "name"),
    [
        (lambda: Queue("bare", key=str, format="json"), "format='json'"),
        (lambda: Queue("jobs", key=str, result=int), "result="),
        (lambda: Listener().on_batch(hooks)(lambda items: None), "on_batch"),
        (lambda: Listener().on(hooks, serial_by=str)(lambda item: None), "serial_by"),
        (lambda: Listener().on(without_key, per_key=2)(lambda item: None), "per_key needs a key"),
    ],
)
def test_what_cannot_work_with_a_key_is_refused_by_name(declare, name):
    with pytest.raises(ValueError, match=name):
        declare()


@pytest.mark.parametrize("twice", [False, True])
def test_a_harness_runs_keys_through_middleware_and_lists_keyed_outputs(twice):
    app, calls = Listener(), []
    out = Queue("out", tuple[str, int], key=lambda item: item[0])

    @app.middleware
    @contextlib.contextmanager
    def note(call):
        calls.append(call.items[0][1])
        yield

    app.on(hooks, output=out)(lambda item: item)
    with Harness(app, deliver_twice=twice) as harness:
        harness.publish_many(hooks, [("a", n) for n in range(3)])
        harness.drain()
        assert harness.outputs(out) == harness.outputs(hooks) == [("a", n) for n in range(3)]
    assert list(dict.fromkeys(calls)) == [0, 1, 2]
    assert len(calls) == (6 if twice else 3)


def test_keys_keep_their_order_on_each_kind_of_storage(env, queue_name):
    queue = Queue(queue_name, tuple[str, int], key=lambda item: item[0], shards=2)
    app, runs, keys = Listener(), [], ["a'b", "ü/#", *map(str, range(30))]
    app.on(queue)(lambda item: runs.append(item))
    with Publisher() as publisher, Admin() as admin:
        for first in (0, 5):
            publisher.publish_many(queue, [(k, n) for n in range(first, first + 5) for k in keys])
        assert admin.depth(queue).items == 320
        app.run(until_empty=True)
        assert admin.busiest_keys(queue) == []
    assert all([n for k, n in runs if k == key] == list(range(10)) for key in keys)


@virtual
async def test_a_turn_is_in_a_format_that_the_first_release_leaves_alone(world):
    await world.publisher.publish(hooks, ("a", 0))
    [message] = await world.store.peek("hooks", 32)
    assert message.text.startswith("wakeq:2:")


@virtual
async def test_a_damaged_head_is_an_error_that_a_purge_mends(world):
    await world.publisher.publish(hooks, ("a", 0))
    await world.records.commit(world.made("table-commit")[-1][1], [Write("head:a", b"[")])
    with pytest.raises(ConfigurationError, match="'head:a' of a key is invalid"):
        await world.publisher.publish(hooks, ("a", 1))
    await world.admin.purge(hooks)
    await world.publisher.publish(hooks, ("a", 2))
    app, runs = recording(world)
    await world.start(app)
    assert runs == [("a", 2)]


@virtual
async def test_a_job_is_refused_by_name(world):
    with pytest.raises(ConfigurationError, match="has key="):
        await world.publisher.submit(hooks, ("a", 0))


@virtual
async def test_a_job_from_a_publisher_without_the_key_fails_by_name_and_keeps_its_items(world):
    app, runs = recording(world)
    await world.start(app)
    single = await world.publisher.submit(without_key, ("a", 0))
    load = await world.publisher.submit_many(without_key, [("a", 1), ("a", 2)])
    for job in single, load:
        with pytest.raises(JobFailed, match="its queue has key="):
            await job.result(timeout=10)
    letters = await world.admin.dead_letters(hooks)
    assert (runs, sorted(letter.item for letter in letters)) == ([], [("a", n) for n in range(3)])
