"""A queue's storage requests, on virtual time."""

import asyncio

from pubsub import Queue
from pubsub.errors import StillClearing
from tests.support.virtual import now, virtual

numbers = Queue("numbers", int)


@virtual
async def test_clearing_goes_on_for_as_long_as_storage_is_at_it(world):
    await world.publisher.publish(numbers, 1)
    reports = []

    async def slow_to_clear(operation, args, call):
        await asyncio.sleep(30)
        if len(reports) < 4:
            raise StillClearing("not done")
        return await call()

    async def report():
        reports.append(now())

    world.tap = slow_to_clear
    await world.publisher._connection().queue_client(numbers).clear(0, report)
    assert (reports, await world.store.count("numbers")) == ([30, 60, 90, 120], 0)


@virtual
async def test_a_message_that_is_put_leased_is_hidden_and_its_receipt_works(world):
    client = world.publisher._connection().queue_client(numbers)
    message = await client.put_leased(0, "1", 30)
    assert (await client.count(0), await client.peek(0, 1)) == (1, [])
    await client.delete(0, message.id, message.receipt)
    assert await client.count(0) == 0


@virtual
async def test_an_empty_text_is_a_message_and_not_a_blob(world):
    await world.publisher.publish(Queue("texts", str, format="text"), "")
    assert [message.text for message in await world.store.peek("texts", 1)] == [""]
