"""Reads and changes the rows of a queue's keys, with as few requests as it can."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from pubsub.batching import Batcher
from pubsub.dead_letters import read_leniently
from pubsub.errors import Conflict, TableNotFound
from pubsub.keys.rows import (
    HEAD,
    MAX_ROWS_PER_TURN,
    PACK,
    PARTITIONS,
    Head,
    Update,
    partition_number,
    row_key,
    unfinished_parts,
)
from pubsub.queue_client import QueueClient
from pubsub.records import AFTER_CONFLICT, RecordClient
from pubsub.retrier import TIMEOUT
from pubsub.stores.base import (
    ABSENT,
    MAX_COMMIT_BYTES,
    MAX_WRITES_PER_COMMIT,
    Message,
    Write,
)
from pubsub.wire import Pack
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.tasks import all_of
from triggers.errors import Unavailable, WakeqError

_REQUESTS_AT_ONCE = 32
_USED = "used"
"""The row that shows that a queue has had keys. Other queues are then spared the search."""


@dataclass(slots=True, eq=False)
class Change:
    """A conditional change to one key, which is decided again whenever a rival got there first."""

    name: str
    """The key, as `key_part` gives it."""
    decide: Callable[[Head | None, float], Update | None]
    """From the head and the store's time. None leaves the key as it is."""
    head: Head | None = None
    """Afterwards, the head as this change left it."""
    is_guessed: bool = False
    """Whether to try `head` before reading. A right guess saves a request."""
    is_made: bool = False
    error: WakeqError | None = None


@dataclass(frozen=True, slots=True)
class KeyState:
    """A key that has work."""

    key: str
    """Its first 200 characters."""
    items: int
    """Those that are unfinished, any that are running included."""
    running: bool
    attempts: int
    """The failed attempts of its first item."""
    waits_for: float
    """Seconds until its first item may run, after a failure or a deferral."""


class Keys:
    """One queue's rows. Changes that wait together share reads and commits."""

    def __init__(self, records: RecordClient, client: QueueClient) -> None:
        self._records, self.client = records, client
        self._prefix, self._is_marked = f"keys:{client.queue.name}", False
        self._partitions = [f"{self._prefix}:{n}" for n in range(PARTITIONS)]
        self._changes = Batcher(self._apply)
        self._requests = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def change(self, *changes: Change) -> None:
        """Try them all, and then raise the error of any that is not known to be made."""
        await self._changes.join(*changes)
        for change in changes:
            if change.error:
                raise change.error

    async def messages(self, name: str, head: Head, rows: int) -> dict[int, Message]:
        """The key's first `rows` rows, by number."""
        texts = {0: head.pack} if head.pack else {}
        start, end = head.first + len(texts), min(head.next, head.first + rows)
        if start < end:
            async with self._requests:
                found = await self._records.scan(
                    self._partition_of(name),
                    start=row_key(name, head, start),
                    end=row_key(name, head, end),
                )
            texts |= {int(row.key[-12:]): row.data.decode(errors="replace") for row in found}
        now = wall_time()
        return {n: Message(f"{head.id}-{n}", text, "", 0, now) for n, text in texts.items()}

    # Changing heads

    async def _apply(self, changes: list[Change]) -> None:
        if not self._is_marked:
            await self._records.commit(self._prefix, [Write(_USED, b"")])
            self._is_marked = True
        deadline = monotonic() + TIMEOUT
        while changes:
            by_partition: defaultdict[str, dict[str, Change]] = defaultdict(dict)
            # A commit may write a row only once, so a second change to a key waits for the first.
            changes = [
                change
                for change in changes
                if by_partition[self._partition_of(change.name)].setdefault(change.name, change)
                is not change
            ]
            groups = [(partition, list(one.values())) for partition, one in by_partition.items()]
            await all_of([self._decide(*group, 0, deadline) for group in groups])

    async def _decide(
        self, partition: str, changes: list[Change], conflicts: int, deadline: float
    ) -> None:
        try:
            await self._read_heads(partition, [one for one in changes if not one.is_guessed])
            now = await self._records.now()
        except WakeqError as error:
            return _fail(changes, error)
        # One busy key fails every commit that it is in, so it gets less company each time.
        most_keys = max(1, len(changes) // 2) if conflicts > 1 else len(changes)
        commits = [_Commit()]
        for change in changes:
            update = change.decide(change.head, now)
            if update and not commits[-1].add(change, update, most_keys):
                commits.append(_Commit())
                commits[-1].add(change, update, most_keys)
        commits = [commit for commit in commits if commit.writes]
        await all_of([self._commit(partition, one, conflicts, deadline) for one in commits])
        return None

    async def _commit(
        self, partition: str, commit: "_Commit", conflicts: int, deadline: float
    ) -> None:
        changes = list(commit.heads)
        # A pack's row is the better proof, since a head soon changes again.
        stored = [write for write in commit.writes if write.data]
        proof = max(stored, key=lambda write: write.key, default=None)
        try:
            async with self._requests:
                versions = await self._records.commit(partition, commit.writes, proof=proof)
        except Conflict:
            if monotonic() > deadline and conflicts > 1:
                busy = f"a key of queue {self.client.queue.name!r} is changed by too many at once"
                return _fail(changes, Unavailable(busy))
            for change in changes:
                change.is_guessed = False
            await asyncio.sleep(AFTER_CONFLICT.delay(conflicts) if conflicts else 0)
            return await self._decide(partition, changes, conflicts + 1, deadline)
        except WakeqError as error:
            return _fail(changes, error)
        for change, (head, position) in commit.heads.items():
            change.head, change.is_made = head and head._replace(version=versions[position]), True
        return None

    async def _read_heads(self, partition: str, changes: list[Change]) -> None:
        """Scan for as long as each scan finds several of them, and then get the rest singly."""
        wanted = sorted(changes, key=lambda change: change.name)
        while len(wanted) > 2:
            start, end = HEAD + wanted[0].name, f"{HEAD}{wanted[-1].name} "
            limit = min(1000, 8 * len(wanted))
            rows = await self._records.scan(partition, start=start, end=end, limit=limit)
            by_key = {row.key: row for row in rows}
            last = rows[-1].key if len(rows) == limit else end
            covered = [change for change in wanted if HEAD + change.name <= last]
            for change in covered:
                row = by_key.get(HEAD + change.name)
                change.head = row and Head.read(row)
            del wanted[: len(covered)]
            if len(covered) < limit / 16:
                break

        async def get(change: Change) -> None:
            async with self._requests:
                row = await self._records.get(partition, HEAD + change.name)
            change.head = row and Head.read(row)

        await all_of([get(change) for change in wanted])

    def _partition_of(self, name: str) -> str:
        return self._partitions[partition_number(name)]

    # Looking and clearing

    async def were_used(self) -> bool:
        """Whether this queue has ever had a key. One request, where a search takes eight."""
        with contextlib.suppress(TableNotFound):
            return await self._records.get(self._prefix, _USED) is not None
        return False

    async def states(self) -> list[KeyState]:
        """Every key that has work."""
        found = await all_of([self._states(partition) for partition in self._partitions])
        return [state for states in found for state in states]

    async def _states(self, partition: str) -> list[KeyState]:
        states = []
        async for _, head in self._heads(partition):
            left = max(0, head.until - await self._records.now())
            running = bool(head.holder and left)
            waits_for = 0 if running else left
            states.append(KeyState(head.key, head.items, running, head.attempts, waits_for))
        return states

    async def packs(self, rows_per_key: int | None = None) -> AsyncIterator[Pack]:
        """The unfinished items of every key, each key's in order."""
        async for name, head in self._heads(*self._partitions):
            end = head.next if rows_per_key is None else min(head.next, head.first + rows_per_key)
            for first in range(head.first, end, MAX_ROWS_PER_TURN):
                rest = head if first == head.first else head._replace(first=first, pack="")
                rows = await self.messages(name, rest, min(end - first, MAX_ROWS_PER_TURN))
                for number, message in rows.items():
                    pack = read_leniently(message, self.client.queue)
                    for part in unfinished_parts(pack, head) if number == head.first else [pack]:
                        yield part

    async def purge(self) -> None:
        """Delete every key's items. A key that is published to meanwhile may keep the new ones."""
        with contextlib.suppress(TableNotFound):
            await all_of([self._purge(partition) for partition in self._partitions])

    async def _purge(self, partition: str) -> None:
        records, size = self._records, MAX_WRITES_PER_COMMIT
        async for rows in records.pages(partition, HEAD, size=size, with_data=False):
            await records.commit(partition, [Write(row.key, None) for row in rows])
        async for rows in records.pages(partition, PACK, size=size, with_data=False):
            names = dict.fromkeys(row.key.split(":")[1] for row in rows)
            looks = [Change(name, lambda head, now: None) for name in names]
            await self._read_heads(partition, looks)
            kept = tuple(f"{PACK}{one.name}:{one.head.id}:" for one in looks if one.head)
            if writes := [Write(row.key, None) for row in rows if not row.key.startswith(kept)]:
                await records.commit(partition, writes)

    async def _heads(self, *partitions: str) -> AsyncIterator[tuple[str, Head]]:
        for partition in partitions:
            with contextlib.suppress(TableNotFound):
                async for rows in self._records.pages(partition, HEAD):
                    for row in rows:
                        yield row.key.removeprefix(HEAD), Head.read(row)


class _Commit:
    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.heads: dict[Change, tuple[Head | None, int]] = {}
        """The head that each change writes, and the position of that write."""
        self._size = 0

    def add(self, change: Change, update: Update, most_keys: int) -> bool:
        """Gives False if it does not fit."""
        version = change.head.version if change.head else ABSENT
        data = update.head.data() if update.head else None
        writes = [Write(HEAD + change.name, data, version), *update.rows]
        size = self._size + sum(len(write.data or b"") for write in writes)
        is_full = len(self.writes) + len(writes) > MAX_WRITES_PER_COMMIT or size > MAX_COMMIT_BYTES
        if is_full or len(self.heads) >= most_keys:
            return False
        self.heads[change] = update.head, len(self.writes)
        self.writes += writes
        self._size = size
        return True


def _fail(changes: list[Change], error: WakeqError) -> None:
    for change in changes:
        change.error = error
