"""Moved to `triggers.observers`."""

from triggers.observers import ObserverSet

__all__ = ["ObserverSet"]
