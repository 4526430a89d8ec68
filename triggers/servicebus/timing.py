"""Moved to `triggers.servicebus.settings`."""

from triggers.servicebus.settings import Timing

__all__ = ["Timing"]
