"""A publisher to a topic that has three subscribers."""

import contextlib
import functools

from benchmarks.contenders import Sender
from benchmarks.items import Item
from pubsub import AsyncAdmin, AsyncPublisher
from pubsub.topics import Topic


@contextlib.asynccontextmanager
async def publisher(case):
    topic = Topic(case.name, Item)
    async with AsyncAdmin() as admin, AsyncPublisher() as client:
        for name in "billing", "mail", "stock":
            await admin.add_subscriber(topic.subscriber(name), wait=False)
        yield Sender(case, functools.partial(client.publish_many, topic))
