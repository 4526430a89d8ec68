"""`publish_many`: streaming, and what it says when it cannot finish."""

import asyncio
import itertools
import tracemalloc

import pytest

from pubsub import InvalidItem, NotAnnounced, PublishError, Queue, StorageFull
from pubsub.publisher import LINGER
from tests.pubsub.publishing import items_in, packs_in, slow_puts, triggers_of
from tests.support.virtual import now, virtual
from triggers.errors import Unavailable
from triggers.events import MAX_COVER

numbers = Queue("numbers", int)


async def counting(limit):
    for n in range(limit):
        yield n


@pytest.mark.parametrize("source", [range, counting])
@virtual
async def test_any_iterable_is_packed_and_covered(world, source):
    triggers = triggers_of(world)
    await world.store.create("numbers")
    assert await world.publisher.publish_many(numbers, source(2500)) == 2500
    assert await items_in(world.store, numbers) == list(range(2500))
    assert len(world.made("put")) == 3
    assert sum(trigger.payload_size for trigger in triggers) == 2500


@virtual
async def test_unpacked_items_get_a_message_each(world):
    await world.publisher.publish_many(numbers, range(70), pack=False)
    assert list(map(len, await packs_in(world.store, "numbers"))) == [1] * 70


@virtual
async def test_no_items_cost_nothing(world):
    triggers = triggers_of(world)
    assert await world.publisher.publish_many(numbers, []) == 0
    assert (world.requests, triggers) == ([], [])


@pytest.mark.parametrize("one_item", ["text", b"bytes", {"a": 1}, 5, None])
@virtual
async def test_one_item_is_not_taken_for_many(world, one_item):
    with pytest.raises(TypeError, match="an iterable of items"):
        await world.publisher.publish_many(Queue("anything"), one_item)


@virtual
async def test_a_refused_item_is_named_and_all_before_it_is_stored(world):
    triggers = triggers_of(world)
    with pytest.raises(InvalidItem, match=r"Item 1,501 was refused.*no later one is") as failure:
        await world.publisher.publish_many(numbers, [*range(1500), "x", 7])
    assert failure.value.stored == 1500
    assert sorted(await items_in(world.store, numbers)) == list(range(1500))
    assert triggers[-1].cover == MAX_COVER


@virtual
async def test_a_source_that_fails_is_the_cause_and_what_it_gave_is_stored(world):
    def rows():
        yield from range(10)
        raise OSError("the file is gone")

    with pytest.raises(PublishError, match=r"the file is gone.*first 10 items") as failure:
        await world.publisher.publish_many(numbers, rows())
    assert isinstance(failure.value.__cause__, OSError)
    assert await items_in(world.store, numbers) == list(range(10))


@pytest.mark.parametrize("fault", [StorageFull("no room"), Unavailable("timed out")])
@virtual
async def test_when_storage_fails_midway_a_resend_from_stored_loses_nothing(world, fault):
    triggers = triggers_of(world)
    slow_puts(world, 0.01, lambda text: text.endswith("\n100") and fault)
    with pytest.raises(PublishError, match="later ones may be too") as failure:
        await world.publisher.publish_many(numbers, itertools.count(), pack=False)
    assert failure.value.stored == 100
    assert set(range(100)) < set(await items_in(world.store, numbers))
    assert triggers[-1].cover == MAX_COVER


@virtual
async def test_an_unannounced_load_says_that_all_of_it_is_stored(world):
    await world.store.create("numbers")
    triggers_of(world, lambda: Unavailable("the bus is down"))
    with pytest.raises(NotAnnounced) as failure:
        await world.publisher.publish_many(numbers, range(2500))
    assert (failure.value.stored, len(world.made("put"))) == (2500, 3)


@virtual
async def test_a_cancelled_load_says_how_far_it_got_and_announces_all_that_it_stored(world):
    await world.store.create("numbers")
    triggers = triggers_of(world)
    slow_puts(world, 1)
    with pytest.raises(TimeoutError) as failure:
        async with asyncio.timeout(1.5):
            await world.publisher.publish_many(numbers, itertools.count(), pack=False)
    assert "The first 64 items are stored" in failure.value.__cause__.__notes__[0]
    await world.publisher.close()
    assert len(await items_in(world.store, numbers)) == 128
    assert sum(trigger.payload_size for trigger in triggers) == 128


@virtual
async def test_closing_stops_a_load(world):
    slow_puts(world, 1)
    load = asyncio.create_task(world.publisher.publish_many(numbers, itertools.count(), pack=False))
    await asyncio.sleep(3.5)
    await world.publisher.close()
    with pytest.raises(PublishError, match="has been closed") as failure:
        await load
    assert failure.value.stored == len(await items_in(world.store, numbers))


@virtual
async def test_a_long_stream_into_slow_storage_takes_bounded_memory(world):
    async def swallow(operation, args, call):
        world.requests.clear()
        await asyncio.sleep(1)

    world.tap = swallow
    fifty_megabytes = ("x" * 10_000 for _ in range(5000))
    tracemalloc.start()
    try:
        await world.publisher.publish_many(Queue("texts", str), fifty_megabytes)
        assert tracemalloc.get_traced_memory()[1] < 12_000_000
    finally:
        tracemalloc.stop()


async def trickle(gap, limit=None):
    for n in itertools.islice(itertools.count(), limit):
        yield n
        await asyncio.sleep(gap)


@pytest.mark.parametrize("gap", [0.01, 0.3, 10])
@virtual
async def test_a_trickle_is_stored_and_announced_as_it_comes(world, gap):
    await world.store.create("numbers")
    triggers = triggers_of(world)
    load = asyncio.create_task(world.publisher.publish_many(numbers, trickle(gap, 40)))
    await asyncio.sleep(LINGER + 0.02)
    early = await items_in(world.store, numbers)
    assert early and triggers and not load.done()
    assert await load == 40
    assert early + await items_in(world.store, numbers) == list(range(40))
    assert len(world.made("put")) == (2 if gap < LINGER else 40)


@virtual
async def test_a_trickle_meets_a_storage_failure_at_its_next_item(world):
    await world.store.create("numbers")
    slow_puts(world, 0.01, lambda text: text.endswith("\n3") and StorageFull("no room"))
    with pytest.raises(PublishError, match="no room") as failure:
        await world.publisher.publish_many(numbers, trickle(60))
    assert (failure.value.stored, round(now())) == (3, 240)
    assert await items_in(world.store, numbers) == [0, 1, 2]


@virtual
async def test_a_trickle_stops_when_its_publisher_is_closed(world):
    load = asyncio.create_task(world.publisher.publish_many(numbers, trickle(60)))
    await asyncio.sleep(90)
    await world.publisher.close()
    with pytest.raises(PublishError, match="has been closed") as failure:
        await load
    assert failure.value.stored == 2


@virtual
async def test_a_cancelled_trickle_stores_nothing_more(world):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(LINGER / 2):
            await world.publisher.publish_many(numbers, trickle(60))
    await asyncio.sleep(120)
    assert not world.requests


@virtual
async def test_waiting_for_slow_storage_does_not_break_up_packs(world):
    await world.store.create("numbers")
    slow_puts(world, 3)
    await world.publisher.publish_many(numbers, counting(70_000))
    assert len(world.made("put")) == 70
