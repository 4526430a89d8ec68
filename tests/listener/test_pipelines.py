"""`output=` and `app.publisher`."""

import asyncio

import pytest

from listener import Delivery, Retry
from pubsub import Queue
from tests.support.virtual import now, virtual
from triggers import MemoryBus, Unavailable

jobs, results = Queue("jobs", int), Queue("results", int)


async def stored(world, queue=results):
    return [(item.id, int(item.body)) for item in await world.admin.peek(queue, 10**6)]


def returns(item):
    return item * 10 if item else None


async def returns_async(item):
    return returns(item)


def returns_a_list(item):
    return [item * 10] if item else []


def yields(item):
    yield from returns_a_list(item)


async def yields_async(item):
    for value in returns_a_list(item):
        yield value


@pytest.mark.parametrize("handler", [returns, returns_async, returns_a_list, yields, yields_async])
@virtual
async def test_outputs_of_many_items_share_a_pack(world, handler):
    app = world.listener()
    app.on(jobs, output=results)(handler)
    await world.publisher.publish_many(jobs, range(900))
    await world.start(app)
    assert sorted(value for _, value in await stored(world)) == list(range(10, 9000, 10))
    assert await world.store.count("results") == 1


@virtual
async def test_a_returned_list_is_one_item_where_the_queue_takes_lists(world):
    app, lists = world.listener(), Queue("lists", list[int])
    app.on(jobs, output=lists)(lambda item: [item, item])
    await world.publisher.publish(jobs, 4)
    await world.start(app)
    assert [item.body for item in await world.admin.peek(lists)] == [b"[4,4]"]


@virtual
async def test_a_long_stream_is_stored_as_it_comes_and_a_rerun_repeats_its_ids(world):
    app = world.listener()

    @app.on(jobs, output=results)
    def fan_out(item, delivery: Delivery):
        yield from range(9000)
        if delivery.attempt == 1:
            raise Retry

    await world.publisher.publish(jobs, 1)
    await world.start(app)
    outputs = await stored(world)
    assert len(outputs) > 9000
    assert len(set(outputs)) == len({item_id for item_id, _ in outputs}) == 9000


@virtual
async def test_ids_stay_short_through_a_long_chain(world):
    app, ids = world.listener(), []

    @app.on(jobs, output=jobs)
    async def count_down(item, delivery: Delivery):
        ids.append(delivery.id)
        return item - 1 if item else None

    await world.publisher.publish(jobs, 100)
    await world.start(app)
    assert len(set(ids)) == 101
    assert max(map(len, ids)) <= 128


@virtual
async def test_an_input_is_settled_only_once_its_output_is_covered(world):
    class Deaf(MemoryBus):
        async def send(self, subject, body):
            if now() < 600 and subject.endswith("results"):
                raise Unavailable("down")
            await super().send(subject, body)

    app = world.listener(bus=Deaf())
    app.on(jobs, output=results)(returns_async)
    await world.publisher.publish(jobs, 1)
    world.serve(app)
    await asyncio.sleep(500)
    assert await world.store.count("jobs") == 1
    await world.asleep(app)
    assert await world.store.count("results") == 1


@virtual
async def test_an_output_of_the_wrong_type_fails_its_input(world):
    app = world.listener()
    app.on(jobs, output=results, max_attempts=1)(lambda item: "text" if item else 5)
    await world.publisher.publish_many(jobs, [0, 1])
    await world.start(app)
    assert [value for _, value in await stored(world)] == [5]
    assert "'results' refused an output" in (await world.admin.dead_letters(jobs))[0].reason


@virtual
async def test_handlers_publish_through_the_listener(world):
    app, other = world.listener(), Queue("other", int)

    @app.on(jobs)
    def blocking(item):
        with app.publisher as publisher:
            publisher.publish(other, item + 1)

    @app.on(other)
    async def awaiting(item):
        await app.async_publisher.publish(results, item + 1)

    await world.publisher.publish_many(jobs, [1, 10])
    await world.start(app)
    assert sorted(value for _, value in await stored(world)) == [3, 12]


@virtual
async def test_the_blocking_publisher_in_an_async_handler_is_an_error_not_a_deadlock(world):
    app = world.listener()

    @app.on(jobs, max_attempts=1)
    async def handle(item):
        app.publisher.publish(results, item)

    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert "async_publisher" in (await world.admin.dead_letters(jobs))[0].reason


@pytest.mark.parametrize("kind", ["def", "async def"])
@virtual
async def test_a_generator_is_closed_as_soon_as_an_output_is_refused(world, kind):
    app, events = world.listener(), []

    def blocking(item):
        try:
            yield object()
        finally:
            events.append("closed")

    async def awaiting(item):
        try:
            yield object()
        finally:
            events.append("closed")

    source = Queue("source", int)
    app.on(source, output=Queue("sink", int), max_attempts=1)(
        blocking if kind == "def" else awaiting
    )
    app.on_dead_letter(lambda letter: events.append("dead"))
    await world.publisher.publish(source, 1)
    await world.start(app)
    assert events == ["closed", "dead"]
