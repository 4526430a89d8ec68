"""The interfaces that every kind of storage implements. All of them keep Azure's rules."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

MAX_MESSAGE_BYTES = 64 * 1024
MAX_MESSAGES_PER_READ = 32
MAX_VISIBILITY = 7 * 24 * 3600

MAX_WRITES_PER_COMMIT = 100
MAX_ROW_BYTES = 750 * 1024
"""A row may be 1 MiB, which Azurite measures after base64."""
MAX_COMMIT_BYTES = 2_500_000
"""Of data. In base64, and with the longest keys, a commit then stays under Azure's 4 MiB."""
MAX_KEY_LENGTH = 512
FORBIDDEN_IN_KEYS = "/\\#?"
"""Partitions and keys are otherwise any printable ASCII, which every store orders alike."""

ABSENT = "absent"
"""As a write's `expect`: the row must not exist."""

WITHOUT_RECORDS = "Or set WAKEQ_RECORDS=none, to do without the features that need records."
"""The second fix, in every error that says why records cannot be used."""


class Message(NamedTuple):
    """A stored message, as one read saw it."""

    id: str
    text: str
    receipt: str
    """Proof of the lease; empty when peeked."""
    reads: int
    """How often it has been leased, this lease included. An update does not reset it."""
    inserted: float
    """Seconds since the epoch."""
    expires_in: float = math.inf
    """Seconds from this read until the store deletes it, by the store's clock and rounded down.

    Only another producer's message expires, and an update does not put that off.
    """


class QueueStore(Protocol):
    """Named queues of text messages, for any number of tasks on one event loop.

    Each call is one request and one attempt. It may raise `QueueNotFound`, `Throttled`,
    `Unavailable`, `StorageFull` or `ConfigurationError`, and `ValueError` for an argument that
    breaks Azure's rules.
    """

    async def create(self, queue: str) -> None:
        """Create the queue unless it exists.

        Raises `Unavailable` while a queue of the same name is being deleted.
        """

    async def drop(self, queue: str) -> None:
        """Delete the queue and its messages."""

    async def clear(self, queue: str) -> None:
        """Delete every message, visible or not. Raises `StillClearing` if some are left."""

    async def put(self, queue: str, text: str, delay: int = 0) -> str:
        """Durably store a message that never expires, hidden for `delay` seconds; return its id."""

    async def put_leased(self, queue: str, text: str, seconds: int) -> Message:
        """Like `put`, but the caller holds the message for `seconds`. This counts as no read."""

    async def lease(self, queue: str, limit: int, seconds: int) -> list[Message]:
        """Take up to `limit` visible messages, and hide them for `seconds`."""

    async def update(
        self, queue: str, message_id: str, receipt: str, seconds: int, text: str | None = None
    ) -> str:
        """Hide a message for `seconds` from now, replacing its text if given.

        Returns the new receipt. Raises `LeaseLost` for a stale receipt or a missing message.
        """

    async def delete(self, queue: str, message_id: str, receipt: str) -> None:
        """Raises `LeaseLost` for a stale receipt or a missing message."""

    async def count(self, queue: str) -> int:
        """How many messages there are, visible or not. It may be too high, but never too low."""

    async def peek(self, queue: str, limit: int) -> list[Message]:
        """See up to `limit` visible messages without changing them."""

    async def close(self) -> None: ...


class LocalQueueStore(ABC):
    """The shortcuts that a `QueueStore` on this machine has, and Azure's has not."""

    @abstractmethod
    def put_blocking(self, queue: str, text: str) -> bool:
        """Try to put a pack's text, on the caller's own thread. After False, use `put` itself."""

    @abstractmethod
    async def delete_many(self, queue: str, receipts: Mapping[str, str]) -> Collection[str]:
        """`receipts` is by message id. Gives the ids that were deleted; the others were stale."""


class Blob(NamedTuple):
    name: str
    created: float
    """Seconds since the epoch."""


class BlobStore(Protocol):
    """Named bytes, for items too big for a message. Names look like `<queue>/<32 hex digits>`.

    Failures are those of `QueueStore`.
    """

    async def create(self) -> None:
        """Create the container or folder that holds the blobs, unless it exists."""

    async def put(self, name: str, data: bytes) -> None:
        """Store durably, replacing any blob of the same name."""

    async def get(self, name: str) -> bytes:
        """Raises `BlobNotFound`."""

    async def delete(self, name: str) -> None:
        """A missing blob is not an error."""

    def scan(self, queue: str) -> AsyncIterator[Blob]:
        """Every blob whose name starts with `<queue>/`."""

    async def close(self) -> None: ...


class Row(NamedTuple):
    key: str
    data: bytes
    version: str
    """Changes with each write, and is never reused, even after the row was deleted."""


class Write(NamedTuple):
    key: str
    data: bytes | None
    """None deletes the row."""
    expect: str | None = None
    """The version that the row must have, or `ABSENT`, which a delete cannot expect.

    None sets no condition, and then deleting a missing row is no error.
    """


class RecordStore(Protocol):
    """Rows of bytes, ordered by key within named partitions. Failures are those of `QueueStore`.

    Each call is one attempt and one request, but for a scan's further pages, the call that finds
    the table missing, and a commit of several writes that deletes a missing row.
    """

    async def create(self) -> None:
        """Create the table unless it exists."""

    async def get(self, partition: str, key: str) -> Row | None: ...

    async def scan(
        self,
        partition: str,
        *,
        start: str = "",
        end: str | None = None,
        limit: int | None = None,
        with_data: bool = True,
    ) -> list[Row]:
        """The first `limit` rows with `start <= key < end`. Without data, each `data` is empty."""

    async def commit(self, partition: str, writes: Sequence[Write]) -> list[str]:
        """Durably make all the writes or none, and give each new version ("" for a delete).

        Raises `Conflict` if a row is not as expected. A key may be written only once.
        """

    def now(self) -> float | None:
        """The store's time in seconds since the epoch, or None until an answer has revealed it.

        It is an estimate, which a later answer may move either way by a fraction of a second.
        """

    async def close(self) -> None: ...


class Storage(Protocol):
    """Where the stores are. Holds no connection, so it can cross a fork or an event loop."""

    @property
    def account(self) -> str:
        """The name by which triggers tell this storage from others."""

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        """Make stores, on the running loop, that do no I/O until they are used.

        With `create`, the blob store creates its container or folder when it first needs it.
        """

    def connect_records(self, *, create: bool = True) -> RecordStore:
        """Like `connect`. With `create`, the store creates its table when it first needs it."""
