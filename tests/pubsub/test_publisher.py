"""`publish` and `notify`, on virtual time."""

import asyncio
import base64
import logging
import math
import random
from datetime import timedelta

import pytest

from pubsub import AsyncPublisher, InvalidItem, NotAnnounced, PublishError, Queue, QueueNotFound
from tests.pubsub.publishing import items_in, packs_in, slow_puts, triggers_of
from tests.support.virtual import now, virtual
from triggers.errors import ConfigurationError, Throttled, Unavailable
from triggers.events import MAX_COVER

numbers = Queue("numbers", int)


@pytest.fixture
def outage():
    """Holds the error that the bus raises, while there is one."""
    return [Unavailable("the bus is down")]


@virtual
async def test_items_three_seconds_apart_each_get_their_own_trigger(world):
    triggers = triggers_of(world)
    for n in range(5):
        await world.publisher.publish(numbers, n)
        assert len(triggers) == n + 1
        await asyncio.sleep(3)
    told = {(t.storage_account, t.queue_name, t.payload_size, t.cover) for t in triggers}
    assert told == {("embedded", "numbers", 1, 0)}


@virtual
async def test_twenty_items_a_second_for_25_seconds_cost_at_most_twelve_triggers(world):
    triggers, app, waits = triggers_of(world), world.listener(), []
    stamps = Queue("stamps", float)

    @app.on(stamps)
    async def handle(sent):
        waits.append(now() - sent)

    await world.start(app)
    async with asyncio.TaskGroup() as group:
        for _ in range(500):
            group.create_task(world.publisher.publish(stamps, now()))
            await asyncio.sleep(0.05)
    await world.asleep(app)
    assert len(triggers) <= 12
    assert len(waits) == 500
    assert sorted(waits)[475] <= 0.15


@virtual
async def test_ten_thousand_single_publishes_cost_a_handful_of_triggers(world):
    triggers = triggers_of(world)
    slow_puts(world, 0.01)

    async def caller():
        for n in range(200):
            await world.publisher.publish(numbers, n)

    await asyncio.gather(*(caller() for _ in range(50)))
    assert len(triggers) <= 5
    assert len(await items_in(world.store, numbers)) == 10_000


@virtual
async def test_concurrent_publishes_share_a_message_and_a_lone_one_does_not_wait(world):
    await world.store.create("numbers")
    slow_puts(world, 0.01)
    await world.publisher.publish(numbers, -1)
    assert now() == pytest.approx(0.01)
    ids = await asyncio.gather(*(world.publisher.publish(numbers, n) for n in range(64)))
    _, shared = await packs_in(world.store, "numbers")
    assert (shared.ids, shared.bodies) == (ids, [b"%d" % n for n in range(64)])
    assert len(set(ids)) == 64


@virtual
async def test_a_shared_message_says_that_its_items_were_validated_only_if_all_were(world):
    queues = [numbers, numbers, Queue("numbers"), Queue("numbers"), numbers]
    await asyncio.gather(*(world.publisher.publish(q, n) for n, q in enumerate(queues)))
    packs = sorted((pack.bodies, pack.typed) for pack in await packs_in(world.store, "numbers"))
    assert packs == [([b"0", b"1"], True), ([b"2", b"3"], False), ([b"4"], True)]


@virtual
async def test_a_refused_or_cancelled_publish_does_not_harm_those_beside_it(world):
    slow_puts(world, 1)
    calls = [asyncio.create_task(world.publisher.publish(numbers, n)) for n in (1, "x", 2, 3)]
    await asyncio.sleep(0.5)
    calls[2].cancel()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, outcomes)) == [str, InvalidItem, asyncio.CancelledError, str]
    assert "Queue 'numbers' refused the item" in str(outcomes[1])
    assert {1, 3} <= set(await items_in(world.store, numbers))


@virtual
async def test_with_no_bus_answering_the_item_is_stored_once_and_the_trigger_is_retried(
    world, outage
):
    await world.store.create("numbers")
    triggers = triggers_of(world, lambda: outage and outage[0])
    with pytest.raises(NotAnnounced, match=r"the bus is down.*needs no resend") as failure:
        await world.publisher.publish(numbers, 1)
    assert (failure.value.stored, now()) == (1, pytest.approx(5))
    await asyncio.sleep(60)
    outage.clear()
    await asyncio.sleep(3)
    assert [trigger.payload_size for trigger in triggers] == [1]
    assert len(world.made("put")) == 1


@virtual
async def test_a_bus_that_can_never_work_fails_at_once(world):
    triggers_of(world, lambda: ConfigurationError("use the Standard tier"))
    with pytest.raises(NotAnnounced, match="use the Standard tier"):
        await world.publisher.publish(numbers, 1)
    assert now() < 1


@virtual
async def test_on_unannounced_log_waits_and_warns_once_in_an_outage(world, outage, caplog):
    triggers = triggers_of(world, lambda: outage and outage[0])
    async with AsyncPublisher(on_unannounced="log", **world.settings) as publisher:
        for n in range(20):
            await publisher.publish(numbers, n)
        assert now() < 6
        outage.clear()
    assert caplog.text.count("needs no resend") == 1
    assert sum(trigger.payload_size for trigger in triggers) == 20


def test_on_unannounced_is_checked():
    with pytest.raises(ValueError, match="'raise' or 'log'"):
        AsyncPublisher(on_unannounced="ignore")


@virtual
async def test_a_throttled_trigger_alone_is_retried_with_the_longest_cover(world):
    await world.store.create("numbers")
    faults = iter([Throttled("busy")])
    triggers = triggers_of(world, lambda: next(faults, None))
    await world.publisher.publish(numbers, 1)
    assert [trigger.cover for trigger in triggers] == [MAX_COVER]
    assert len(world.made("put")) == 1


@pytest.mark.parametrize(
    ("fault", "longest_cover"), [(Unavailable("timed out"), MAX_COVER), (Throttled("busy"), 0)]
)
@virtual
async def test_a_failed_put_is_retried_and_covered_if_it_may_yet_land(world, fault, longest_cover):
    triggers, faults = triggers_of(world), iter([fault])
    slow_puts(world, 0.01, lambda text: next(faults, None))
    await world.publisher.publish(numbers, 1)
    assert await items_in(world.store, numbers) == [1]
    assert max(trigger.cover for trigger in triggers) == longest_cover


@virtual
async def test_an_unconfirmed_put_is_announced_before_the_error_says_so(world):
    triggers = triggers_of(world)
    slow_puts(world, 30, lambda text: Unavailable("timed out"))
    with pytest.raises(PublishError, match=r"not known to be stored.*may still run") as failure:
        await world.publisher.publish(numbers, 1)
    assert failure.value.stored == 0
    assert [trigger.cover for trigger in triggers] == [MAX_COVER]


@pytest.mark.parametrize(("delay", "hidden"), [(0.2, 1), (timedelta(minutes=1), 60)])
@virtual
async def test_a_delayed_item_is_never_early_and_its_trigger_says_when(world, delay, hidden):
    triggers = triggers_of(world)
    await world.publisher.publish(numbers, 1, delay=delay)
    assert (triggers[0].due_in, triggers[0].due_until) == (hidden, hidden)
    await asyncio.sleep(hidden - 0.1)
    assert await items_in(world.store, numbers) == []
    await asyncio.sleep(0.2)
    assert await items_in(world.store, numbers) == [1]


@pytest.mark.parametrize("delay", [-1, math.nan, math.inf, "30", None, True])
@virtual
async def test_a_bad_delay_is_refused_before_any_request(world, delay):
    with pytest.raises((TypeError, ValueError), match="delay"):
        await world.publisher.publish(numbers, 1, delay=delay)
    with pytest.raises((TypeError, ValueError), match="delay"):
        await world.publisher.publish_many(numbers, [1], delay=delay)
    assert not world.requests


@virtual
async def test_many_distinct_delays_leave_nothing_behind(world):
    for delay in range(400):
        await world.publisher.publish(numbers, 1, delay=delay)
        await asyncio.sleep(1)
    assert len(world.publisher._connection()._senders) < 100


@virtual
async def test_an_items_own_key_is_its_id(world):
    keyed = Queue("keyed", dict, id=lambda item: item["key"])
    assert await world.publisher.publish(keyed, {"key": 0}) == "0"
    for bad in ({}, {"key": None}, {"key": ""}, {"key": "x" * 257}):
        with pytest.raises(InvalidItem, match="id="):
            await world.publisher.publish(keyed, bad)
    assert [pack.ids for pack in await packs_in(world.store, "keyed")] == [["0"]]


@virtual
async def test_a_large_item_goes_to_a_blob_that_its_message_names(world):
    text = random.Random(0).randbytes(100_000).hex()
    await world.publisher.publish(Queue("large", str), text)
    [pack] = await packs_in(world.store, "large")
    assert (await world.blobs.get(pack.blob), pack.blob_bytes) == (f'"{text}"'.encode(), 200_002)


@virtual
async def test_shards_take_turns_and_the_trigger_names_them(world):
    triggers, sharded = triggers_of(world), Queue("sharded", int, shards=4)
    await world.publisher.publish_many(sharded, range(8000))
    assert [await world.store.count(sharded.shard_name(n)) for n in range(4)] == [2] * 4
    assert {n for t in triggers for n in t.stored_on if t.shards == 4} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("format", "text"), [("json", '{"a":1}'), ("base64", base64.b64encode(b'{"a":1}').decode())]
)
@virtual
async def test_a_bare_queue_holds_one_plain_item_a_message(world, format, text):
    bare = Queue("bare", dict, format=format)
    ids = await asyncio.gather(*(world.publisher.publish(bare, {"a": 1}) for _ in range(2)))
    await world.publisher.publish_many(bare, [{"a": 1}] * 2)
    with pytest.raises(InvalidItem, match="only the wakeq format can carry larger items"):
        await world.publisher.publish(bare, {"a": "é" * 33_000})
    messages = await world.store.peek("bare", 32)
    assert [message.text for message in messages] == [text] * 4
    assert {message.id for message in messages[:2]} == set(ids)


@virtual
async def test_notify_sends_a_trigger_without_touching_storage(world):
    triggers = triggers_of(world)
    await world.publisher.notify(numbers, payload_size=5000)
    await world.publisher.notify(numbers)
    assert [(t.payload_size, t.cover) for t in triggers] == [(5000, MAX_COVER), (0, 0)]
    for bad in ({"payload_size": -1}, {"cover": 11}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            await world.publisher.notify(numbers, **bad)
    assert not world.requests


@virtual
async def test_a_name_in_place_of_a_queue_is_explained(world):
    publisher = world.publisher
    for call in (publisher.publish, publisher.publish_many, world.admin.redrive):
        with pytest.raises(TypeError, match="must be a Queue, not str"):
            await call("numbers", [1])


@virtual
async def test_without_create_a_missing_queue_names_the_fix(world):
    async with AsyncPublisher(create=False, **world.settings) as publisher:
        with pytest.raises(QueueNotFound, match="wakeq provision"):
            await publisher.publish(numbers, 1)
    assert not world.made("create")


@virtual
async def test_with_the_bus_set_to_none_a_stored_item_is_published(world):
    async with AsyncPublisher(storage=world.memory, bus="none") as publisher:
        await publisher.publish(numbers, 1)
    assert await items_in(world.store, numbers) == [1]


@virtual
async def test_closing_finishes_what_is_under_way_and_refuses_more(world):
    triggers, bare = triggers_of(world), Queue("bare", int, format="json")
    slow_puts(world, 1)
    calls = [asyncio.create_task(world.publisher.publish(q, 1)) for q in (numbers, bare)]
    await asyncio.sleep(0.1)
    await world.publisher.close()
    assert {trigger.queue_name for trigger in triggers} == {"numbers", "bare"}
    await asyncio.gather(*calls)
    with pytest.raises(RuntimeError, match="this Publisher is closed"):
        await world.publisher.publish(numbers, 2)


@virtual
async def test_closing_while_storage_hangs_gives_every_caller_an_error(world):
    slow_puts(world, 3600)
    calls = []
    for n in range(8):
        calls.append(asyncio.create_task(world.publisher.publish(numbers, n)))
        await asyncio.sleep(0.1)
    await world.publisher.close()
    async with asyncio.timeout(1):
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {PublishError}


@virtual
async def test_closing_with_unannounced_items_says_what_to_do(world, outage, caplog):
    triggers_of(world, lambda: outage[0])
    with pytest.raises(NotAnnounced):
        await world.publisher.publish(numbers, 1)
    await world.publisher.close()
    [error] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "wakeq notify" in error.message


@virtual
async def test_closing_does_not_wait_for_a_bus_that_has_refused_for_good(world, caplog):
    triggers_of(world, lambda: ConfigurationError("the key is wrong"))
    with pytest.raises(NotAnnounced):
        await world.publisher.publish(numbers, 1)
    await world.publisher.close()
    assert now() < 0.1
    assert "no trigger announced" in caplog.text
