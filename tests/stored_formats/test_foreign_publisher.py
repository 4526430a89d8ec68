"""The documented format is enough to publish without wakeq."""

import asyncio
import hashlib

from listener import Delivery, Listener, State
from pubsub import Queue
from tests.stored_formats.foreign_publisher import ForeignPublisher
from tests.support.waiting import until


async def test_a_publisher_made_of_the_sdks_alone_wakes_a_listener(azurite, standin, queue_name):
    storage, bus = azurite.connection_string, standin.connection_string
    app = Listener(storage=storage, bus=bus, topic=queue_name, max_idle=1)
    queue, handled = Queue(queue_name), {}

    @app.on(queue)
    async def record(item, delivery: Delivery):
        handled[delivery.id] = item

    def is_asleep():
        state = app[queue].query_state()
        return state.link == "up" and state.state is State.ASLEEP

    foreign = ForeignPublisher(storage, bus, queue_name, queue_name, shards=2)
    one, large, late = {"one": {"name": "Zoë <&>\n"}}, {"large": "x" * 70_000}, {"late": None}
    many = {f"many-{n}": [n] * 10 for n in range(500)}
    serving = asyncio.create_task(app.serve())
    try:
        await until(is_asleep, 90)
        for items, options in [(late, {"delay": 1}), (one, {}), (large, {}), (many, {"shard": 1})]:
            await asyncio.to_thread(foreign.publish, items, **options)
        await until(lambda: len(handled) == 503 and app[queue].query_state().triggers == 4)
    finally:
        app.stop()
        await serving
    assert handled == one | large | late | many


def test_long_names_are_derived_as_documented():
    name = "a" * 43 + "-" + "b" * 19
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    assert Queue(name).poison_name == f"{'a' * 43}-{digest}-poison"
    assert Queue(name).shard_name(12) == f"{'a' * 43}-{digest}-shard-12"
