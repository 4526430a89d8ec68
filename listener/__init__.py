"""Listeners, which sleep until a trigger wakes them."""

import importlib
from typing import TYPE_CHECKING

from listener.import_names import check_import_names

if TYPE_CHECKING:
    from listener.app import Listener
    from listener.delivery import Delivery, Reject, Retry
    from listener.queue_listener import QueueListener
    from listener.state import QueueState
    from listener.waking.lookout import STOP
    from listener.waking.wake import State
    from listener.waking.worker_rules import table_rule

_HOMES = {
    "STOP": "waking.lookout",
    "Delivery": "delivery",
    "Listener": "app",
    "QueueListener": "queue_listener",
    "QueueState": "state",
    "Reject": "delivery",
    "Retry": "delivery",
    "State": "waking.wake",
    "table_rule": "waking.worker_rules",
}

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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loaded on first use, so that `wakeq --help` need not wait for them."""
        if name not in _HOMES:
            raise AttributeError(f"module 'listener' has no attribute {name!r}")
        check_import_names()
        globals()[name] = getattr(importlib.import_module(f"listener.{_HOMES[name]}"), name)
        return globals()[name]
