"""The cases that need real processes use the end-to-end fixtures."""

from tests.end_to_end.conftest import admin, azure, gate, listen, processes, publisher, queue

__all__ = ["admin", "azure", "gate", "listen", "processes", "publisher", "queue"]
