"""The trigger event, the buses that carry it, and their observers."""

from triggers.errors import ConfigurationError, Throttled, Unavailable, WakeqError
from triggers.event_bus import AsyncEventBus, EventBus
from triggers.events import MAX_COVER, CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp
from triggers.memory import MemoryBus
from triggers.observers import Observer, Subscription

__all__ = [
    "MAX_COVER",
    "AsyncEventBus",
    "CloudQueueWorkDetectedTriggerEvent",
    "ConfigurationError",
    "EventBus",
    "LinkDown",
    "LinkUp",
    "MemoryBus",
    "Observer",
    "Subscription",
    "Throttled",
    "Unavailable",
    "WakeqError",
]
