"""Listeners, which sleep until a trigger wakes them."""

from listener.app import Listener
from listener.delivery import Delivery, Reject, Retry
from listener.queue_listener import QueueListener
from listener.rules.wake import State
from listener.rules.workers import table_rule
from listener.state import QueueState
from listener.watcher import STOP

__all__ = [
    "STOP",
    "Delivery",
    "Listener",
    "QueueListener",
    "QueueState",
    "Reject",
    "Retry",
    "State",
    "table_rule",
]
