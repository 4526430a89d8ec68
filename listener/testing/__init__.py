"""Runs a listener in memory, on virtual time."""

from listener.testing.harness import Harness

__all__ = ["Harness"]
