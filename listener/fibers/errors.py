"""The ways in which a fiber refuses a task."""

from triggers.errors import WakeqError


class FiberClosed(WakeqError):
    """The fiber, or its event loop, is closed. The task was not accepted."""


class FiberFull(WakeqError):
    """The fiber already holds `max_queued` tasks. The task was not accepted."""
