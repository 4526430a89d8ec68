"""A leased message, and the record of what has happened to its items."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from listener.rules.outcome import Outcome
from pubsub.stores.base import Message
from pubsub.wire import Pack


class Emitted(NamedTuple):
    """An item that a handler produced for its `output` queue."""

    id: str
    body: bytes
    trace: str | None


class LeasedMessage:
    """Any thread may finish an item; all else belongs to the event loop.

    An item's setback and outputs are recorded before it joins `finished`, and each item joins once.
    """

    def __init__(
        self,
        shard: int,
        message: Message,
        pack: Pack,
        on_complete: Callable[["LeasedMessage"], None],
    ) -> None:
        self.shard, self.pack, self.size = shard, pack, len(pack)
        self.id, self.receipt, self.reads = message.id, message.receipt, message.reads
        self.bytes = pack.blob_bytes or sum(map(len, pack.bodies))
        self.writable = True
        """False if it must stay as it is, for consumers that are not wakeq."""
        self.finished: list[int] = []
        self.setbacks: dict[int, Outcome] = {}
        self.outputs: dict[int, list[Emitted]] = {}
        self._on_complete = on_complete
        self.saved = 0
        """So many of `finished` have had their setbacks and outputs stored."""
        self.saved_at = self.renew_at = 0.0
        self.request = asyncio.Lock()
        self.saving = self.renewing = self.cut_short = False
        self.closed = False
        """It is settled or lost, so no more of its items start."""

    @property
    def complete(self) -> bool:
        return self.cut_short or len(self.finished) == self.size

    def finish(self, index: int) -> None:
        self.finished.append(index)
        if len(self.finished) == self.size:
            self._on_complete(self)

    def set_back(self, setback: Outcome, indexes: Iterable[int] | None = None) -> None:
        """Finish these items, or all, without success."""
        for index in range(self.size) if indexes is None else indexes:
            self.setbacks[index] = setback
            self.finish(index)
