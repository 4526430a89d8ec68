"""Consume Azure Storage Queues without polling them. The everyday names are all here."""

import importlib
from typing import TYPE_CHECKING

from wakeq._import_names import check_import_names

if TYPE_CHECKING:
    from listener import (
        STOP,
        Call,
        Defer,
        Delivery,
        Listener,
        QueueState,
        Reject,
        Retry,
        State,
        table_rule,
    )
    from listener.testing import Harness
    from pubsub import (
        Admin,
        AsyncAdmin,
        AsyncJob,
        AsyncPublisher,
        Codec,
        DeadLetter,
        InvalidItem,
        Job,
        JobCancelled,
        JobFailed,
        JobNotFound,
        JobStatus,
        KeyState,
        Limit,
        NoSubscribers,
        NotAnnounced,
        Publisher,
        PublishError,
        Queue,
        StorageFull,
        Subscriber,
        SubscribersFailed,
        Topic,
    )
    from triggers import AsyncEventBus, ConfigurationError, EventBus, WakeqError

__all__ = [
    "STOP",
    "Admin",
    "AsyncAdmin",
    "AsyncEventBus",
    "AsyncJob",
    "AsyncPublisher",
    "Call",
    "Codec",
    "ConfigurationError",
    "DeadLetter",
    "Defer",
    "Delivery",
    "EventBus",
    "Harness",
    "InvalidItem",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobNotFound",
    "JobStatus",
    "KeyState",
    "Limit",
    "Listener",
    "NoSubscribers",
    "NotAnnounced",
    "PublishError",
    "Publisher",
    "Queue",
    "QueueState",
    "Reject",
    "Retry",
    "State",
    "StorageFull",
    "Subscriber",
    "SubscribersFailed",
    "Topic",
    "WakeqError",
    "table_rule",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Names are loaded on first use, so that `wakeq --help` need not wait for them."""
        if name in __all__:
            check_import_names()
            for package in ("triggers", "pubsub", "listener", "listener.testing"):
                if name in (module := importlib.import_module(package)).__all__:
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'wakeq' has no attribute {name!r}")
