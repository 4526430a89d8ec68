"""What can go wrong with storing and publishing."""

from triggers.errors import ConfigurationError, Unavailable, WakeqError


class QueueNotFound(ConfigurationError):
    """The queue does not exist."""


class TableNotFound(ConfigurationError):
    """The table of records does not exist."""


class Conflict(WakeqError):
    """The row `key` was not as a commit expected, so nothing was written."""

    def __init__(self, key: str) -> None:
        super().__init__(f"The record {key!r} was changed by someone else")
        self.key = key


class BlobNotFound(WakeqError):
    """The blob that holds a large item does not exist."""


class StorageFull(WakeqError):
    """The embedded store's disk is full. What was stored before is intact."""


class StillClearing(Unavailable):
    """A large queue has been cleared only in part. Clearing it again goes on from there."""


class LeaseLost(WakeqError):
    """The message has been leased by someone else, or is gone."""


class Unreadable(WakeqError):
    """A message is in no format that wakeq reads."""


class NewerFormat(WakeqError):
    """A message was written by a later release of wakeq."""


class PublishError(WakeqError):
    """A publish did not complete. An item whose publish raised may still run."""

    stored = 0
    """This many items, counted from the first, are known to be stored."""


class InvalidItem(PublishError, ValueError):
    """An item is of the wrong type, past a limit, or would not reach its handler unchanged."""


class NotAnnounced(PublishError):
    """The items are stored and need no resend, but no trigger has got through yet."""


class JobNotFound(WakeqError, LookupError):
    """No job has this id: it was never submitted, or it has been cleared out."""


class JobFailed(WakeqError):
    """An item of the job became a dead letter, or its publisher stopped midway."""

    reason = ""


class JobCancelled(WakeqError):
    """The job was cancelled."""
