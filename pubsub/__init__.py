"""Queues, and publishing to them."""

import triggers

if not hasattr(triggers, "CloudQueueWorkDetectedTriggerEvent"):
    raise ImportError(f"{triggers.__file__} hides wakeq's package 'triggers': rename it")

from pubsub.admin import Admin, AsyncAdmin, Depth, Waiting
from pubsub.dead_letters import DeadLetter
from pubsub.errors import InvalidItem, NotAnnounced, PublishError, QueueNotFound, StorageFull
from pubsub.publisher import AsyncPublisher, Publisher
from pubsub.queue import Queue
from pubsub.stores.embedded import MemoryStorage

__all__ = [
    "Admin",
    "AsyncAdmin",
    "AsyncPublisher",
    "DeadLetter",
    "Depth",
    "InvalidItem",
    "MemoryStorage",
    "NotAnnounced",
    "PublishError",
    "Publisher",
    "Queue",
    "QueueNotFound",
    "StorageFull",
    "Waiting",
]
