"""Stores dead letters, and wakes any listener that reads them as a queue of its own."""

from listener.uncovered import UncoveredPublishes
from pubsub.connection import Connection
from pubsub.errors import NotAnnounced
from pubsub.packing import fit
from pubsub.queue import Queue
from pubsub.queue_client import POISON, QueueClient
from pubsub.sender import on_uncovered
from pubsub.wire import Pack
from triggers._runtime.log import get_logger

log = get_logger("wakeq.listener")


async def store_dead_letter(
    connection: Connection, client: QueueClient, pack: Pack, uncovered: UncoveredPublishes
) -> None:
    """In an outage of the bus its trigger joins `uncovered`, which the original must wait for."""
    sender = connection.sender(Queue(client.queue.poison_name))
    [encoded] = fit(pack)
    if encoded.text:
        stored, _ = await sender.put(encoded)
    else:  # Its blob belongs under the name of the queue that it died in.
        await client.put(POISON, encoded, on_unconfirmed=sender.cover_unconfirmed)
        stored = sender.force_trigger(cover=0, items=1)
    before = on_uncovered.set(uncovered.add)
    try:
        await sender.wait_until_covered(stored)
    except NotAnnounced as error:  # A listener may have no right to send. The sender has warned.
        log.debug("Listeners to the dead letters were not told: %s", error)
    finally:
        on_uncovered.reset(before)
