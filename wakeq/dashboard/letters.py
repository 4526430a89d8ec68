"""A listing of dead letters, grouped by reason."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pubsub import DeadLetter, Queue
from pubsub.connection import Connection
from pubsub.dead_letters import DeadLetterScan, letters_in, read_leniently

MOST_LISTED = 20_000
"""A listing is kept in memory."""


@dataclass(frozen=True, slots=True)
class Group:
    reason: str
    letters: list[DeadLetter]
    """Latest first."""

    @property
    def key(self) -> str:
        return _digest(self.reason)


class Listing:
    def __init__(self, letters: Iterable[DeadLetter], at: datetime | None = None) -> None:
        self.at = at or datetime.now(UTC)
        self._all = sorted(letters, key=lambda letter: letter.died_at, reverse=True)
        self.letters = {letter_key(letter): letter for letter in self._all}
        self.count = len(self._all)
        by_reason = defaultdict(list)
        for letter in self._all:
            by_reason[letter.reason].append(letter)
        groups = [Group(reason, group) for reason, group in by_reason.items()]
        groups.sort(key=lambda group: (-len(group.letters), group.reason))
        self.groups = {group.key: group for group in groups}

    def select(self, ids: set[str], reason: str) -> list[DeadLetter]:
        """What an `Admin` would take for these. Ids may repeat, and a part of a reason matches."""
        return [each for each in self._all if each.id in ids and reason in each.reason]

    def without(self, letters: list[DeadLetter]) -> "Listing":
        gone = set(map(id, letters))
        return Listing([each for each in self._all if id(each) not in gone], self.at)


def letter_key(letter: DeadLetter) -> str:
    """Names a dead letter in a URL. Its id would not do: that is any text, and may repeat."""
    return _digest(letter.id, letter.reason, letter.died_at.timestamp())


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


@contextlib.asynccontextmanager
async def list_by_leasing(
    connection: Connection, queue: Queue[Any], on_progress: Callable[[int], None]
) -> AsyncIterator[Listing]:
    """Putting them back takes a request each, so the listing is given before that."""
    letters: list[DeadLetter] = []
    async with DeadLetterScan(connection.queue_client(queue, only_existing=True)) as scan:
        async for page in scan.pages(MOST_LISTED):
            for message in page:
                letters += letters_in(queue, read_leniently(message, queue))
            on_progress(len(letters))
        yield Listing(letters)
