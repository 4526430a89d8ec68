"""Queues, and publishing to them."""

from pubsub.admin import (
    Admin,
    AsyncAdmin,
    Depth,
    Scheduled,
    ScheduledItem,
    SubscriberState,
    Waiting,
)
from pubsub.codec import Codec
from pubsub.dead_letters import DeadLetter
from pubsub.errors import (
    InvalidItem,
    JobCancelled,
    JobFailed,
    JobNotFound,
    NotAnnounced,
    PublishError,
    QueueNotFound,
    StorageFull,
)
from pubsub.jobs import AsyncJob, AsyncPublisher, Job, JobStatus, Publisher
from pubsub.keys import KeyState
from pubsub.limits import Limit
from pubsub.queue import Queue
from pubsub.topics import NoSubscribers, Subscriber, SubscribersFailed, Topic

__all__ = [
    "Admin",
    "AsyncAdmin",
    "AsyncJob",
    "AsyncPublisher",
    "Codec",
    "DeadLetter",
    "Depth",
    "InvalidItem",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobNotFound",
    "JobStatus",
    "KeyState",
    "Limit",
    "NoSubscribers",
    "NotAnnounced",
    "PublishError",
    "Publisher",
    "Queue",
    "QueueNotFound",
    "Scheduled",
    "ScheduledItem",
    "StorageFull",
    "Subscriber",
    "SubscriberState",
    "SubscribersFailed",
    "Topic",
    "Waiting",
]
