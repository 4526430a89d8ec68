"""Finds the moment at which nothing is ready or running in any of a listener's queues.

One queue's handler may fill another, so they must all be empty at once. That is so if nothing was
running when a look at all of them began, the look found nothing, and no read leased anything
meanwhile. A message that is hidden, by a delay or by another listener's lease, is not ready.
"""

import asyncio
from collections.abc import Mapping, Sequence

from listener.consumer import Consumer
from listener.features import QueueFeature
from pubsub.errors import StorageFull
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import all_of
from triggers.errors import Unavailable

log = get_logger("wakeq.listener")

_CHECK_INTERVAL = 0.02
_RETRY_INTERVAL = 1.0


async def wait_until_empty(
    consumers: Mapping[str, Consumer], features: Mapping[str, Sequence[QueueFeature]]
) -> None:
    def reads_with_work() -> dict[str, int]:
        return {name: consumer.reads_with_work for name, consumer in consumers.items()}

    while True:
        await asyncio.sleep(_CHECK_INTERVAL)
        if any(consumer.is_busy() for consumer in consumers.values()):
            continue
        before = reads_with_work()
        try:
            ready = await all_of([_has_ready(consumers[name], features[name]) for name in before])
        except (Unavailable, StorageFull) as error:
            log.debug("Storage could not say whether the queues are empty: %s", error)
            await asyncio.sleep(_RETRY_INTERVAL)
            continue
        if not any(ready) and reads_with_work() == before:
            return


async def _has_ready(consumer: Consumer, features: Sequence[QueueFeature]) -> bool:
    for feature in features:
        await feature.catch_up()
    client, watcher = consumer.client, consumer.watcher
    if watcher.is_paused or not consumer.chain.has_consumer:
        return False
    for shard, count in enumerate(await client.count_all(watcher.shards, search=True)):
        if count and await client.peek(shard, 1):
            watcher.expect(shard, 0)
            return True
    await consumer.wait_for_reads()  # One of them may have hidden a message from the peek.
    return False
