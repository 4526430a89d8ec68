"""What a sender's triggers say, and what a listener asks of it for outputs and released items."""

import asyncio
import logging

import pytest

from pubsub import Queue
from pubsub.wire import Pack
from tests.pubsub.publishing import slow_puts, triggers_of
from tests.support.virtual import now, virtual
from triggers.errors import ConfigurationError, Throttled, Unavailable

numbers = Queue("numbers", int, shards=4)


def sender_of(world, queue=numbers):
    return world.publisher._connection().sender(queue)


@virtual
async def test_send_stores_once_and_waits_through_a_long_outage_of_the_bus(world):
    back_at = now() + 300
    triggers = triggers_of(world, lambda: Unavailable("down") if now() < back_at else None)
    await sender_of(world).send(Pack(["a", "b"], 1, [b"1", b"2"]))
    assert now() >= back_at
    assert [trigger.payload_size for trigger in triggers] == [2]
    assert [item.id for item in await world.admin.peek(numbers)] == ["a", "b"]


@virtual
async def test_send_to_a_bare_queue_leaves_out_inherited_headers(world):
    bare = Queue("bare", int, format="json")
    await sender_of(world, bare).send(Pack(["a", "b"], 1, [b"1", b"2"], [{"tenant": "t"}] * 2))
    assert sorted(message.text for message in await world.store.peek("bare", 32)) == ["1", "2"]


@virtual
async def test_a_burst_of_announcements_is_one_trigger_which_a_close_still_sends(world):
    triggers = triggers_of(world)
    for n in range(100):
        sender_of(world).announce(1 + n % 2, 3)
    await world.publisher.close()
    [trigger] = triggers
    assert (trigger.payload_size, trigger.messages) == (300, 100)
    assert (trigger.shards, trigger.stored_on, trigger.cover) == (4, (1, 2), 0)


@pytest.mark.parametrize("error", [Unavailable("down"), ConfigurationError("no rights")])
@virtual
async def test_a_failed_announcement_is_silent_and_does_not_stop_the_next(world, caplog, error):
    errors = [None, error]
    triggers = triggers_of(world, errors.pop)
    for items in (1, 2):
        sender_of(world).announce(0, items)
        await asyncio.sleep(60)
    assert [trigger.payload_size for trigger in triggers] == [2]
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


@virtual
async def test_an_unanswered_announcement_delays_a_close_by_two_seconds_at_most(world, caplog):
    triggers_of(world, latency=3600)
    sender_of(world).announce(0, 1)
    began = now()
    await world.publisher.close()
    assert now() - began == pytest.approx(2, abs=0.1)
    assert not [record for record in caplog.records if record.levelno > logging.INFO]


@virtual
async def test_an_announcement_after_a_close_does_not_use_the_bus_again(world):
    triggers, sender = triggers_of(world), sender_of(world)
    await world.publisher.close()
    sender.announce(0, 1)
    await asyncio.sleep(60)
    assert not triggers


async def publish_each(world, gap, items):
    for n in range(items):
        await world.publisher.publish(numbers, n)
        await asyncio.sleep(gap)


@virtual
async def test_a_slow_streams_covers_are_for_the_first_shard_only(world):
    triggers = triggers_of(world)
    await publish_each(world, 0.1, 100)
    assert triggers[-1].cover == 10
    assert {(trigger.stored_on, trigger.only_stored_on) for trigger in triggers} == {((0,), True)}


@virtual
async def test_a_notification_is_for_every_shard_that_a_listener_knows(world):
    triggers = triggers_of(world)
    await world.publisher.notify(numbers)
    assert [(one.stored_on, one.only_stored_on) for one in triggers] == [((0, 1, 2, 3), False)]


@pytest.mark.parametrize(("is_costly", "sent"), [(False, range(120, 121)), (True, range(20))])
@virtual
async def test_the_bus_is_asked_once_whether_a_slow_stream_can_afford_a_trigger_for_each_item(
    world, is_costly, sent
):
    triggers, asked = triggers_of(world), []

    async def answer():
        asked.append(now())
        return is_costly

    world.bus.is_costly = answer
    await publish_each(world, 10, 10)
    assert not asked
    triggers.clear()
    await publish_each(world, 1, 120)
    assert (len(asked), len(triggers) in sent) == (1, True)


@virtual
async def test_a_slow_stream_keeps_to_covers_for_a_quarter_of_an_hour_after_a_throttled_trigger(
    world,
):
    faults = [Throttled("busy")]
    triggers = triggers_of(world, lambda: faults and faults.pop())
    await publish_each(world, 1, 880)
    assert len(triggers) < 90
    await publish_each(world, 1, 60)
    assert triggers[-1].cover == 0


@virtual
async def test_a_slow_stream_spreads_over_the_shards_once_storage_throttles_it(world):
    faults = [Throttled("busy")]
    slow_puts(world, 0.01, lambda text: faults and faults.pop())
    await publish_each(world, 1, 8)
    assert len({request[1] for request in world.made("put")}) == 4
