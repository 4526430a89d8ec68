"""Stores dead letters, and wakes any listener that reads them as a queue of its own."""

import os
import socket

from listener.uncovered import UncoveredPublishes
from pubsub.connection import Connection
from pubsub.errors import NotAnnounced
from pubsub.packing import EncodedPack, fit
from pubsub.queue import Queue
from pubsub.queue_client import POISON, QueueClient
from pubsub.sender import on_uncovered
from pubsub.wire import Pack, end_of
from triggers._runtime.log import get_logger

log = get_logger("wakeq.listener")

_SHORT_TRACEBACK_BYTES = 500


async def store_dead_letter(
    connection: Connection, client: QueueClient, pack: Pack, uncovered: UncoveredPublishes
) -> None:
    """In an outage of the bus its trigger joins `uncovered`, which the original must wait for."""
    sender = connection.sender(Queue(client.queue.poison_name))
    encoded = _encode(pack)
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


def _encode(pack: Pack) -> EncodedPack:
    """Adds where it died. Its traceback is cut short if that keeps the item out of a blob."""
    death = pack.death
    assert death
    death.host, death.pid = socket.gethostname(), os.getpid()
    whole = death.traceback
    for size in (len(whole.encode()), _SHORT_TRACEBACK_BYTES):
        death.traceback = end_of(whole, size)
        [encoded] = fit(pack)
        if encoded.text:
            return encoded
    death.traceback = whole
    return encoded
