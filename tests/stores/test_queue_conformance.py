"""What every queue store must do. WAKEQ_TEST_STORAGE adds a real account to those tested."""

import asyncio
import contextlib
import math
import time

import pytest

from pubsub.errors import LeaseLost, QueueNotFound
from pubsub.stores.base import MAX_MESSAGE_BYTES, MAX_VISIBILITY, LocalQueueStore
from tests.support.waiting import until


@pytest.fixture
async def store(any_storage):
    queues, _ = any_storage.connect()
    yield queues
    await queues.close()


@pytest.fixture
async def queue(store, queue_name):
    await store.create(queue_name)
    yield queue_name
    with contextlib.suppress(QueueNotFound):
        await store.drop(queue_name)


async def leased(store, queue, text="text", seconds=60):
    await store.put(queue, text)
    (message,) = await store.lease(queue, 1, seconds)
    return message


async def test_a_message_is_put_leased_and_deleted(store, queue):
    message_id = await store.put(queue, "hello")
    (message,) = await store.lease(queue, 32, 60)
    assert (message.id, message.text, message.reads) == (message_id, "hello", 1)
    assert message.inserted == pytest.approx(time.time(), abs=60)
    await store.delete(queue, message.id, message.receipt)
    assert await store.count(queue) == 0
    assert await store.lease(queue, 32, 60) == []


async def test_a_message_that_wakeq_put_never_expires(store, queue):
    await store.put(queue, "text")
    seen = await store.peek(queue, 1) + await store.lease(queue, 1, 60)
    assert [message.expires_in for message in seen] == [math.inf] * 2


async def test_a_message_that_is_put_leased_is_held_by_its_receipt(store, queue):
    message = await store.put_leased(queue, "a<b\r", 60)
    assert (message.text, message.reads, message.expires_in) == ("a<b\r", 0, math.inf)
    assert message.inserted == pytest.approx(time.time(), abs=60)
    assert await store.lease(queue, 32, 60) == []
    await store.update(queue, message.id, message.receipt, 0)
    (again,) = await store.lease(queue, 32, 60)
    assert (again.id, again.text, again.reads) == (message.id, message.text, 1)
    other = await store.put_leased(queue, "other", 60)
    await store.delete(queue, other.id, other.receipt)
    assert await store.count(queue) == 1


async def test_texts_come_back_unchanged(store, queue):
    texts = [
        "",
        '<a b="c">&amp; \']]></a>',
        " padded\t\n",
        "one\r\ntwo\rthree",
        "é 漢 🙂 \x7f \x85 \u2028 \ufffd",
        "007",
        "x" * MAX_MESSAGE_BYTES,
        "é" * (MAX_MESSAGE_BYTES // 2),
    ]
    sent = {await store.put(queue, text): text for text in texts}
    assert {message.id: message.text for message in await store.peek(queue, 32)} == sent
    assert {message.id: message.text for message in await store.lease(queue, 32, 60)} == sent


async def test_creating_a_queue_again_keeps_its_messages(store, queue):
    await store.put(queue, "kept")
    await store.create(queue)
    assert await store.count(queue) == 1


async def test_hidden_messages_are_counted_but_not_seen(store, queue):
    await leased(store, queue)
    await store.put(queue, "later", MAX_VISIBILITY)
    assert await store.count(queue) == 2
    assert await store.lease(queue, 32, 60) == []
    assert await store.peek(queue, 32) == []


async def test_delays_and_leases_run_out(store, queue):
    first = await leased(store, queue, "leased", seconds=1)
    await store.put(queue, "delayed", 1)
    await store.put_leased(queue, "held", 1)

    async def all_visible():
        return len(await store.peek(queue, 32)) == 3

    await until(all_visible)
    again = await store.lease(queue, 32, 60)
    reads = {message.text: message.reads for message in again}
    assert reads == {"leased": 2, "delayed": 1, "held": 1}
    with pytest.raises(LeaseLost):
        await store.delete(queue, first.id, first.receipt)


async def test_concurrent_leases_share_out_the_messages_within_their_limits(store, queue):
    ids = await asyncio.gather(*(store.put(queue, str(number)) for number in range(40)))
    batches = await asyncio.gather(*(store.lease(queue, 7, 60) for _ in range(8)))
    assert max(map(len, batches)) == 7
    assert sorted(message.id for batch in batches for message in batch) == sorted(ids)


async def test_peeking_changes_nothing(store, queue):
    await store.put(queue, "one")
    await store.put(queue, "two")
    (seen,) = await store.peek(queue, 1)
    assert (seen.receipt, seen.reads) == ("", 0)
    assert [message.reads for message in await store.lease(queue, 32, 60)] == [1, 1]


async def test_an_update_replaces_the_text_and_keeps_the_reads(store, queue):
    message = await leased(store, queue)
    await store.update(queue, message.id, message.receipt, 0, "new\r")
    (again,) = await store.lease(queue, 1, 60)
    assert (again.id, again.text, again.reads) == (message.id, "new\r", 2)
    assert again.inserted == message.inserted


async def test_a_renewal_keeps_the_message_hidden_and_its_text(store, queue):
    message = await leased(store, queue, "same")
    receipt = await store.update(queue, message.id, message.receipt, MAX_VISIBILITY)
    assert await store.peek(queue, 1) == []
    await store.update(queue, message.id, receipt, 0)
    assert [message.text for message in await store.peek(queue, 1)] == ["same"]


async def test_only_the_newest_receipt_works(store, queue):
    message = await leased(store, queue)
    receipt = await store.update(queue, message.id, message.receipt, 60)
    with pytest.raises(LeaseLost):
        await store.update(queue, message.id, message.receipt, 0, "stale")
    with pytest.raises(LeaseLost):
        await store.delete(queue, message.id, message.receipt)
    assert await store.count(queue) == 1
    await store.delete(queue, message.id, receipt)
    with pytest.raises(LeaseLost):
        await store.delete(queue, message.id, receipt)
    with pytest.raises(LeaseLost):
        await store.update(queue, message.id, receipt, 60)


async def test_clearing_empties_one_queue_of_visible_and_hidden_messages(store, queue):
    other = f"{queue}-other"
    await store.create(other)
    await store.put(other, "kept")
    await leased(store, queue)
    await store.put(queue, "visible")
    await store.clear(queue)
    assert await store.count(queue) == 0
    assert [message.text for message in await store.lease(other, 32, 60)] == ["kept"]
    await store.drop(other)


async def test_every_call_on_a_dropped_queue_says_that_it_is_missing(store, queue):
    message = await leased(store, queue)
    await store.drop(queue)
    for call, *arguments in [
        (store.put, "text"),
        (store.put_leased, "text", 60),
        (store.lease, 1, 60),
        (store.peek, 1),
        (store.update, message.id, message.receipt, 60),
        (store.delete, message.id, message.receipt),
        (store.count,),
        (store.clear,),
        (store.drop,),
    ]:
        with pytest.raises(QueueNotFound, match=queue):
            await call(queue, *arguments)


async def test_connections_see_each_others_messages(any_storage, store, queue):
    other, _ = any_storage.connect()
    await other.put(queue, "shared")
    await other.close()
    assert [message.text for message in await store.lease(queue, 1, 60)] == ["shared"]


async def test_illegal_names_are_refused(store):
    for name in ["ab", "a" * 64, "Upper", "a--b", "-ab", "ab-", "a/b", "abc\n"]:
        with pytest.raises(ValueError, match="not a valid queue name"):
            await store.create(name)


async def test_illegal_texts_are_refused(store, queue):
    message = await leased(store, queue)
    too_long = ["x" * (MAX_MESSAGE_BYTES + 1), "é" * (MAX_MESSAGE_BYTES // 2 + 1)]
    for text in [*too_long, "\x00", "a\x1b", "\ufffe", "\uffff", "\ud800"]:
        with pytest.raises(ValueError):
            await store.put(queue, text)
        with pytest.raises(ValueError):
            await store.update(queue, message.id, message.receipt, 0, text)
    assert await store.count(queue) == 1


async def test_times_and_limits_out_of_bounds_are_refused(store, queue):
    for call, *arguments in [
        *[(store.put, "text", delay) for delay in (-1, 0.5, MAX_VISIBILITY + 1)],
        *[(store.lease, 1, seconds) for seconds in (0, 1.5, MAX_VISIBILITY + 1)],
        *[(store.put_leased, "text", seconds) for seconds in (0, 1.5, MAX_VISIBILITY + 1)],
        *[(store.lease, limit, 60) for limit in (0, 33)],
        *[(store.peek, limit) for limit in (0, 33)],
        *[(store.update, "1", "r", seconds) for seconds in (-1, 0.5, MAX_VISIBILITY + 1)],
    ]:
        with pytest.raises(ValueError, match="whole number"):
            await call(queue, *arguments)


async def test_deleting_many_takes_only_the_messages_whose_receipts_are_fresh(store, queue):
    if not isinstance(store, LocalQueueStore):
        pytest.skip("Azure deletes one message a request")
    for text in "abcd":
        await store.put(queue, text)
    a, b, c, d = await store.lease(queue, 4, 60)
    await store.update(queue, b.id, b.receipt, 0)
    receipts = {a.id: a.receipt, b.id: b.receipt, c.id: d.receipt, d.id: d.receipt, "x": "y"}
    assert set(await store.delete_many(queue, receipts)) == {a.id, d.id}
    assert not await store.delete_many(queue, receipts)
    assert await store.count(queue) == 2
    assert [message.text for message in await store.lease(queue, 32, 60)] == ["b"]
