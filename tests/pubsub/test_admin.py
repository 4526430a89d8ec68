"""Looking into queues and repairing them."""

import asyncio
import random

import pytest

from listener import Delivery, Reject
from pubsub import Admin, AsyncAdmin, Depth, NotAnnounced, Publisher, Queue, wire
from pubsub.errors import StillClearing
from pubsub.wire import Death, Pack
from tests.pubsub.publishing import packs_in, triggers_of
from tests.support.virtual import now, virtual
from triggers.errors import Unavailable, WakeqError

jobs = Queue("jobs")
LARGE = random.Random(0).randbytes(100_000).hex()


def dead(n):
    return wire.encode(Pack([f"d{n}"], 100 + n, [b" %d" % n], attempts=5, death=Death("no", 900)))


async def put_dead_letters(world, *texts):
    await world.store.create(jobs.poison_name)
    for text in texts:
        await world.store.put(jobs.poison_name, text)


async def reject(world, *items):
    """Gives their ids, once a listener has made them dead letters."""
    app = world.listener()

    @app.on(jobs)
    async def refuse(item):
        raise Reject("no")

    ids = [await world.publisher.publish(jobs, item) for item in items]
    serving = world.serve(app)
    await world.asleep(app)
    app.stop()
    await serving
    return ids


async def blob_count(world):
    return len([blob async for blob in world.blobs.scan("jobs")])


def test_a_queue_that_does_not_exist_is_empty(env, queue_name):
    queue = Queue(queue_name, shards=2)
    with Admin() as admin:
        assert admin.depth(queue) == Depth(0, 0, 0, 1)
        assert admin.peek(queue) == admin.dead_letters(queue) == []
        acts = admin.purge, admin.redrive, admin.purge_dead, admin.clear_orphans
        assert [act(queue) for act in acts] == [0] * 4


def test_depth_peek_and_purge_reach_shards_that_the_caller_does_not_know(env, queue_name):
    with Publisher() as publisher, Admin() as admin:
        publisher.publish_many(Queue(queue_name, shards=3), range(3000))
        publisher.publish(Queue(queue_name), -1, delay=60)
        queue = Queue(queue_name)
        assert admin.depth(queue) == Depth(messages=4, items=4000, dead_letters=0, shards=3)
        assert len(admin.peek(queue, 5)) == 5
        assert sorted(int(item.body) for item in admin.peek(queue, 9999)) == list(range(3000))
        assert (admin.purge(queue), admin.depth(queue).messages) == (4, 0)


async def test_more_dead_letters_than_one_peek_shows_are_listed_and_put_back(
    any_storage, queue_name
):
    queue, (store, blobs) = Queue(queue_name), any_storage.connect()
    await store.create(queue.poison_name)
    await asyncio.gather(*(store.put(queue.poison_name, dead(n)) for n in range(40)))
    await store.close()
    await blobs.close()
    with Admin(storage=any_storage, bus="none") as admin:
        assert {letter.id for letter in admin.dead_letters(queue)} == {f"d{n}" for n in range(40)}
        assert len(admin.dead_letters(queue, limit=35)) == 35
        assert (admin.redrive(queue, "d39"), admin.purge_dead(queue, ["d0", "d9", "x"])) == (1, 2)
        assert admin.depth(queue) == Depth(1, 1, 37, 1)


@virtual
async def test_peeking_shows_unreadable_messages_and_costs_no_attempt(world):
    await world.store.create("jobs")
    for text in ("not json", "wakeq:3:later"):
        await world.store.put("jobs", text)
    assert [item.body for item in await world.admin.peek(jobs)] == [b"not json", b"wakeq:3:later"]
    assert [message.reads for message in await world.store.peek("jobs", 32)] == [0, 0]


@virtual
async def test_purging_a_queue_keeps_its_dead_letters(world):
    await reject(world, 1)
    await world.admin.purge(jobs)
    assert (await world.admin.depth(jobs)).dead_letters == 1


@virtual
async def test_redriving_keeps_ids_bytes_and_times_and_wakes_a_listener(world):
    app, seen = world.listener(), []

    @app.on(jobs)
    async def handle(item, delivery: Delivery):
        seen.append((delivery.id, item, delivery.attempt, delivery.enqueued_at.timestamp()))

    await world.start(app)
    await put_dead_letters(world, *map(dead, range(70)))
    assert await world.admin.redrive(jobs) == 70
    await world.asleep(app)
    assert set(seen) == {(f"d{n}", n, 1, 100 + n) for n in range(70)}
    assert await world.admin.depth(jobs) == Depth(0, 0, 0, 1)


@virtual
async def test_a_dead_letter_stays_until_its_redrive_is_announced(world):
    triggers_of(world, lambda: Unavailable("the bus is down"))
    await put_dead_letters(world, dead(1))
    with pytest.raises(NotAnnounced):
        await world.admin.redrive(jobs)
    assert [letter.id for letter in await world.admin.dead_letters(jobs)] == ["d1"]
    assert [pack.bodies for pack in await packs_in(world.store, "jobs")] == [[b" 1"]]


@virtual
async def test_what_another_consumer_buried_is_redriven_as_it_was(world):
    texts = ["eyJhIjogMX0=", "not json", "wakeq:3:later"]
    await put_dead_letters(world, *texts)
    reasons = {letter.reason for letter in await world.admin.dead_letters(jobs)}
    assert reasons == {"put here by another consumer"}
    assert await world.admin.redrive(jobs) == 3
    assert {message.text for message in await world.store.peek("jobs", 32)} == set(texts)


@virtual
async def test_choosing_one_item_of_a_buried_pack_spares_the_others(world):
    await put_dead_letters(world, wire.encode(Pack(["a", "b", "c"], 1, [b"1", b"2", b"3"])))
    assert [letter.body for letter in await world.admin.dead_letters(jobs, ["b"])] == [b"2"]
    assert await world.admin.purge_dead(jobs, ["a"]) == 1
    assert await world.admin.redrive(jobs, ["b"]) == 1
    assert [item.id for item in await world.admin.peek(jobs)] == ["b"]
    assert [letter.id for letter in await world.admin.dead_letters(jobs)] == ["c"]


@virtual
async def test_a_large_dead_letter_keeps_its_blob_until_it_is_purged(world):
    first, second = await reject(world, LARGE, LARGE + "!")
    assert [letter.body for letter in await world.admin.dead_letters(jobs)] == [b"", b""]
    [letter] = await world.admin.dead_letters(jobs, [first])
    assert jobs.codec.decode(letter.body) == LARGE
    await world.admin.redrive(jobs, [first])
    await world.admin.purge_dead(jobs, [second])
    assert [blob.name async for blob in world.blobs.scan("jobs")] == [letter.blob]
    assert [item.blob for item in await world.admin.peek(jobs)] == [letter.blob]


@virtual
async def test_only_old_blobs_that_nothing_names_are_cleared(world):
    await reject(world, LARGE)
    await world.publisher.publish(jobs, LARGE)
    await asyncio.sleep(3601)
    await world.store.lease("jobs", 1, 600)
    with pytest.raises(WakeqError, match="in use"):
        await world.admin.clear_orphans(jobs)
    await world.publisher.publish(jobs, LARGE)
    await world.admin.purge(jobs)
    assert (await world.admin.clear_orphans(jobs), await blob_count(world)) == (1, 2)
    assert await world.admin.clear_orphans(jobs, older_than=0) == 1
    [letter] = await world.admin.dead_letters(jobs)
    assert await world.blobs.get(letter.blob)


@virtual
async def test_no_blob_is_cleared_while_a_dead_letter_cannot_be_read(world):
    await world.blobs.put("jobs/" + "0" * 32, b"1")
    await put_dead_letters(world, "wakeq:3:later")
    with pytest.raises(WakeqError, match="cannot read"):
        await world.admin.clear_orphans(jobs, older_than=0)
    assert await blob_count(world) == 1


@pytest.mark.parametrize("limit", [-1, 1.5, "5"])
@virtual
async def test_a_bad_limit_is_refused(world, limit):
    for look in (world.admin.peek, world.admin.dead_letters):
        with pytest.raises(ValueError, match="limit must be"):
            await look(jobs, limit=limit)


@virtual
async def test_a_depth_takes_two_rounds_of_requests(world):
    async def slowly(operation, args, call):
        await asyncio.sleep(1)
        return await call()

    await world.publisher.publish_many(jobs, range(5))
    await put_dead_letters(world, dead(1), dead(2))
    world.tap, began = slowly, now()
    async with AsyncAdmin(**world.settings) as admin:
        assert await admin.depth(jobs) == Depth(1, 5, 2, 1)
    assert round(now() - began) == 2


@pytest.mark.parametrize("buried_by", ["a listener", "the first release", "another consumer"])
@pytest.mark.parametrize("repair", ["redrive", "purge_dead"])
@virtual
async def test_another_queues_blob_is_never_read_or_deleted(world, buried_by, repair):
    blob = "other/" + "0" * 32
    await world.blobs.put(blob, b'"theirs"')
    death = Death("no", 9) if buried_by == "the first release" else None
    text = wire.encode(Pack(["a"], 1, blob=blob, death=death))
    if buried_by == "a listener":
        await world.store.create("jobs")
        await world.store.put("jobs", text)
        await reject(world)
    else:
        await put_dead_letters(world, text)
    [listed] = await world.admin.dead_letters(jobs)
    [letter] = await world.admin.dead_letters(jobs, [listed.id])
    assert (letter.blob, letter.body) == (None, text.encode())
    assert await world.admin.clear_orphans(jobs, older_than=0) == 0
    assert await getattr(world.admin, repair)(jobs) == 1
    await world.admin.purge(jobs)
    assert await world.blobs.get(blob) == b'"theirs"'


@virtual
async def test_a_blob_is_no_orphan_while_the_dead_letters_own_dead_letter_names_it(world):
    await world.blobs.put(blob := "jobs/" + "0" * 32, b"1")
    await world.store.create("jobs-poison-poison")
    letter = Pack(["a"], 1, blob=blob, death=Death("no", 9))
    await world.store.put("jobs-poison-poison", wire.encode(letter))
    assert await world.admin.clear_orphans(jobs, older_than=0) == 0


@virtual
async def test_a_redrive_forgets_blames_and_keeps_the_type_mark(world):
    letter = Pack(["a"], 1, [b"1"], crashes=3, blames=3, typed=True, death=Death("no", 9))
    await put_dead_letters(world, wire.encode(letter))
    await world.admin.redrive(jobs)
    [pack] = await packs_in(world.store, "jobs")
    assert (pack.crashes, pack.blames, pack.typed) == (0, 0, True)


def slow_requests(world, seconds):
    async def slowly(operation, args, call):
        await asyncio.sleep(seconds)
        return await call()

    world.tap = slowly


@pytest.mark.parametrize(("count", "latency"), [(9000, 0.5), (2500, 40)])
@virtual
async def test_a_long_listing_ends_with_each_letter_once(world, count, latency):
    await put_dead_letters(world, *map(dead, range(count)))
    slow_requests(world, latency)
    async with AsyncAdmin(**world.settings) as admin, asyncio.timeout(200 * latency):
        letters = await admin.dead_letters(jobs)
    assert sorted(letter.id for letter in letters) == sorted(f"d{n}" for n in range(count))
    assert len(await packs_in(world.store, jobs.poison_name)) == count


@pytest.mark.parametrize(("repair", "queued"), [("redrive", 1), ("purge_dead", 0)])
@virtual
async def test_a_repair_that_outlasts_its_leases_reaches_each_letter_once(world, repair, queued):
    await put_dead_letters(world, *map(dead, range(2000)))
    slow_requests(world, 15)
    chosen = [f"d{n}" for n in range(0, 2000, 100)]
    async with AsyncAdmin(**world.settings) as admin, asyncio.timeout(3000):
        assert await getattr(admin, repair)(jobs, chosen) == 20
    depth = await world.admin.depth(jobs)
    assert (depth.messages, depth.dead_letters) == (20 * queued, 1980)


@virtual
async def test_a_long_listing_lets_most_leases_run_out_and_leaves_each_letter_visible(world):
    await put_dead_letters(world, *map(dead, range(5000)))
    slow_requests(world, 0.1)
    async with AsyncAdmin(**world.settings) as admin:
        assert len(await admin.dead_letters(jobs)) == 5000
    assert len(world.made("update")) < 2500
    assert len(await packs_in(world.store, jobs.poison_name)) == 5000


@pytest.mark.parametrize("fault", ["storage slows down", "the count is too high"])
@virtual
async def test_a_listing_whose_short_leases_run_out_too_soon_has_each_letter_once(world, fault):
    async def tap(operation, args, call):
        is_slow = fault == "storage slows down" and len(world.made("lease")) > 40
        await asyncio.sleep(5 if is_slow else 0.1)
        answer = await call()
        return answer + 3 if operation == "count" and fault == "the count is too high" else answer

    await put_dead_letters(world, *map(dead, range(2000)))
    world.tap = tap
    async with AsyncAdmin(**world.settings) as admin, asyncio.timeout(600):
        letters = await admin.dead_letters(jobs)
    assert sorted(letter.id for letter in letters) == sorted(f"d{n}" for n in range(2000))
    assert len(await packs_in(world.store, jobs.poison_name)) == 2000


@pytest.mark.parametrize("call", ["dead_letters", "redrive", "purge_dead"])
@virtual
async def test_a_search_by_id_among_many_ends_once_it_has_met_each_id(world, call):
    await put_dead_letters(world, *map(dead, range(1000)))
    async with AsyncAdmin(**world.settings) as admin:
        found = await getattr(admin, call)(jobs, ["d3", "d40"])
    assert (len(found) if call == "dead_letters" else found) == 2
    assert len(world.made("lease")) == 3


@pytest.mark.parametrize(("count", "only"), [(200, {}), (600, {"reason": "no"})])
@virtual
async def test_a_repeated_id_is_found_among_few_letters_or_with_a_reason(world, count, only):
    await put_dead_letters(world, *map(dead, [*range(count), 0]))
    assert await world.admin.redrive(jobs, ["d0"], **only) == 2


@virtual
async def test_a_purge_cancels_the_jobs_that_have_not_ended(world):
    ended, submit = Queue("ended"), world.publisher.submit
    unfinished = [
        await submit(jobs, 1),
        await submit(jobs, 2, delay=3600),
        await world.publisher.submit_many(jobs, range(5), id="load", then=ended),
    ]
    done = await world.publisher.submit_many(jobs, [])
    waits = asyncio.gather(*[job.wait(timeout=10) for job in unfinished])
    await world.admin.purge(jobs)
    assert [status.state for status in await waits] == ["cancelled"] * 3
    assert (await done.status()).state == "done"
    assert [item.id for item in await world.admin.peek(ended)] == ["jobs/load"]


@virtual
async def test_a_queue_that_never_had_a_key_is_not_searched_for_keys(world):
    await world.publisher.publish(jobs, 1, delay=5)
    await world.publisher.publish(jobs, 2, delay=500)
    async with AsyncAdmin(**world.settings) as admin:
        assert (await admin.depth(jobs)).items == 2
        assert await admin.purge(jobs) == 2
    assert not [scan for scan in world.made("table-scan") if scan[1].startswith("keys:")]


@virtual
async def test_a_long_purge_reports_how_many_messages_are_left(world):
    async def clear_two_at_a_time(operation, args, call):
        if operation == "clear" and await world.store.count("jobs") > 2:
            for message in await world.store.lease("jobs", 2, 60):
                await world.store.delete("jobs", message.id, message.receipt)
            raise StillClearing("more is left")
        return await call()

    await world.publisher.publish_many(jobs, range(7), pack=False)
    world.tap, left = clear_two_at_a_time, []
    async with AsyncAdmin(**world.settings) as admin:
        assert await admin.purge(jobs, left.append) == 7
    assert (left, await world.store.count("jobs")) == ([5, 3, 1], 0)
