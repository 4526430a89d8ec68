"""Listeners, which sleep until a trigger wakes them."""

from listener.app import Listener, QueueListener
from listener.delivery import Call, Defer, Delivery, Reject, Retry
from listener.options import table_rule
from listener.rules.wake import State
from listener.state import QueueState
from listener.watcher import STOP

__all__ = [
    "STOP",
    "Call",
    "Defer",
    "Delivery",
    "Listener",
    "QueueListener",
    "QueueState",
    "Reject",
    "Retry",
    "State",
    "table_rule",
]
