"""Queues, and publishing to them."""

from pubsub.admin import Admin, AsyncAdmin, Depth, Scheduled, ScheduledItem, Waiting
from pubsub.codec import Codec
from pubsub.dead_letters import DeadLetter
from pubsub.errors import InvalidItem, NotAnnounced, PublishError, QueueNotFound, StorageFull
from pubsub.publisher import AsyncPublisher, Publisher
from pubsub.queue import Queue
from pubsub.stores.embedded import MemoryStorage

__all__ = [
    "Admin",
    "AsyncAdmin",
    "AsyncPublisher",
    "Codec",
    "DeadLetter",
    "Depth",
    "InvalidItem",
    "MemoryStorage",
    "NotAnnounced",
    "PublishError",
    "Publisher",
    "Queue",
    "QueueNotFound",
    "Scheduled",
    "ScheduledItem",
    "StorageFull",
    "Waiting",
]
