"""The log has a line for each change of state, and none for each request."""

import asyncio
import itertools
import logging

from listener import Listener
from pubsub import AsyncPublisher, Queue
from tests.support.virtual import virtual
from tests.support.waiting import until


@virtual
async def test_each_change_of_state_is_one_line(world, caplog):
    app, queue = world.listener(), Queue("numbers", int)

    @app.on(queue)
    async def handle(n):
        await asyncio.sleep(0.01)

    await world.start(app)
    caplog.set_level(logging.DEBUG, "wakeq")
    await world.publisher.publish_many(queue, range(100), pack=False)
    await world.publisher.publish(queue, 1, delay=60)
    await world.asleep(app)
    assert len(world.requests) > 200
    states = [message.removeprefix("Queue 'numbers' is ") for message in caplog.messages]
    assert set(states) == {"working", "watching", "asleep"}
    assert (states[0], states[-1]) == ("working", "asleep")
    assert all(before != after for before, after in itertools.pairwise(states))


async def test_a_root_logger_at_info_gets_no_line_for_a_request(env, queue_name, caplog):
    caplog.set_level(logging.INFO)
    app, queue = Listener(), Queue(queue_name, str)
    app.on(queue)(lambda text: None)
    serving = asyncio.create_task(app.serve())
    try:
        await until(lambda: app[queue].query_state().link == "up")
        async with AsyncPublisher() as publisher:
            await publisher.publish_many(queue, ["x"] * 29 + ["x" * 2_000_000], pack=False)
        await until(lambda: app[queue].query_state().handled == 30)
    finally:
        app.stop()
        await serving
    assert {record.name.partition(".")[0] for record in caplog.records} == {"wakeq"}
    assert len(caplog.records) < 10
