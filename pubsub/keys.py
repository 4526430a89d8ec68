"""Stores each key's items in order, and sends the turns that tell listeners a key has work.

A key that has work has a `Head` row, and numbered rows that each hold a pack. The queue carries
only *turns*. listener/keys.py takes them, and docs/wire-format.md has the rows. To publish:
1. Append rows and update the head, in one commit that is conditional on the head's version.
2. Put a turn in the queue, unless the head names one already.
3. Send a trigger, as for any message.

Invariants:
- A head names a turn only once a listener has read that turn from the queue. Until then every
  publisher sends one, so a publisher that dies after step 1 leaves no key waiting for its turn.
- A turn is dropped only if its head is gone or names another, and a head never changes its turn.
- A head is deleted only with its last row, by a write that any append defeats.
"""

import asyncio
import contextlib
import math
import re
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import orjson

from pubsub.dead_letters import read_leniently
from pubsub.errors import Conflict, TableNotFound
from pubsub.headers import NO_HEADERS
from pubsub.packing import EncodedPack, fit, new_id
from pubsub.queue_client import QueueClient
from pubsub.records import RecordClient, key_part
from pubsub.retrier import TIMEOUT
from pubsub.sender import Due, InQueue, Unreported
from pubsub.stores.base import (
    ABSENT,
    MAX_COMMIT_BYTES,
    MAX_WRITES_PER_COMMIT,
    Message,
    Row,
    Write,
)
from pubsub.wire import MAX_PACK_ITEMS, Pack
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.tasks import all_of
from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Unavailable, WakeqError

T = TypeVar("T")

PARTITIONS = 8
"""Together they take most of an account's rate. Changing this would move keys that have work."""
MAX_ROWS_PER_TURN = MAX_WRITES_PER_COMMIT - 1

_HEAD, _PACK = "head:", "pack:"
_NAME = re.compile(r"[\w.~=-]{1,128}", re.ASCII)
_MAX_ROWS_PER_APPEND = 32
_MAX_BYTES_IN_HEAD = 1024
_MAX_KEYS_PER_BATCH = 4000
_KEY_SHOWN = 200
_REQUESTS_AT_ONCE = 32
_TURN_OVERDUE_AFTER = 3600
_AFTER_CONFLICT = Backoff(0.002, 0.25)


class Head(NamedTuple):
    """What is stored about a key while it has work."""

    key: str
    """For people to read, so a long one is cut short."""
    id: str
    """Random. Its turns and rows carry it, so those of the key's earlier heads never match."""
    turn: str = ""
    holder: str = ""
    """The read of a message, as `<message id> <read count>`, under which its items are running."""
    until: float = 0
    """The end of the holder's lease or, with no holder, the time before which nothing may run."""
    first: int = 0
    next: int = 0
    """Its rows are numbered from `first` up to `next`, which is not used yet."""
    done: int = 0
    """How many items of the first row are finished."""
    attempts: int = 0
    history: Sequence[tuple[float, str]] = ()
    """The failed attempts of the first unfinished item: how many, and when and why the latest."""
    singly: int = 0
    """So many items get a turn each, because one of them may be killing its process."""
    added: int = 0
    finished: int = 0
    size: int = 0
    """These three count the items and the bytes of all the rows that it has had."""
    pack: str = ""
    """Row 0, if that is short. A lone item then takes one write."""
    resent: bool = False
    version: str = ABSENT

    @classmethod
    def read(cls, row: Row) -> "Head":
        try:
            fields = orjson.loads(row.data)
            known = {name: fields[name] for name in cls._fields[:-1] if name in fields}
            return cls(**known, version=row.version)
        except (ValueError, TypeError) as error:
            # To skip the row would lose the key's items, or their order.
            raise ConfigurationError(
                f"The record {row.key!r} of a key is invalid: {describe(error)}. "
                "Repair or delete that row, or purge its queue"
            ) from None

    @property
    def items(self) -> int:
        return max(1, self.added - self.finished)

    def data(self) -> bytes:
        fields = zip(self._fields[:-1], self, strict=False)
        return orjson.dumps({"key": ""} | {name: value for name, value in fields if value})

    def is_served_by(self, turn: str) -> bool:
        return turn == self.turn if self.turn else turn.startswith(f"{self.id}.")


class Update(NamedTuple):
    head: Head | None
    """None deletes it."""
    rows: Sequence[Write] = ()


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


@dataclass(slots=True)
class _Batch(Generic[T]):
    members: list[T] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


class _Batcher(Generic[T]):
    """Runs one batch at a time, in order. Callers that come meanwhile share the next."""

    def __init__(self, run: Callable[[list[T]], Awaitable[None]]) -> None:
        self._run, self._one_at_a_time = run, asyncio.Lock()
        self.open: _Batch[T] | None = None

    async def join(self, members: Iterable[T]) -> None:
        is_first = self.open is None
        batch = self.open = self.open or _Batch()
        batch.members += members
        await (self._lead(batch) if is_first else batch.ended.wait())
        if batch.error:
            raise batch.error

    async def _lead(self, batch: _Batch[T]) -> None:
        batch.error = Unavailable("the process stopped before storage answered")
        try:
            await asyncio.sleep(0)  # Callers that began together then all join.
            async with self._one_at_a_time:
                self._close(batch)
                await self._run(batch.members)
            batch.error = None
        except Exception as error:
            batch.error = error
        finally:
            self._close(batch)
            batch.ended.set()

    def _close(self, batch: _Batch[T]) -> None:
        if self.open is batch:
            self.open = None


class Keys:
    """One queue's rows. Changes that wait together share reads and commits."""

    def __init__(self, records: RecordClient, client: QueueClient) -> None:
        self._records, self.client = records, client
        self._partitions = [f"keys:{client.queue.name}:{n}" for n in range(PARTITIONS)]
        self._changes = _Batcher(self._apply)
        self._requests = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def change(self, *changes: Change) -> None:
        """Try them all, and then raise the error of any that is not known to be made."""
        await self._changes.join(changes)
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
                    start=_row_key(name, head, start),
                    end=_row_key(name, head, end),
                )
            texts |= {int(row.key[-12:]): row.data.decode(errors="replace") for row in found}
        now = wall_time()
        return {n: Message(f"{head.id}-{n}", text, "", 0, now) for n, text in texts.items()}

    # Changing heads

    async def _apply(self, changes: list[Change]) -> None:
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
            await all_of(
                [
                    self._decide(p, list(one.values()), 0, deadline)
                    for p, one in by_partition.items()
                ]
            )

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
            await asyncio.sleep(_AFTER_CONFLICT.delay(conflicts) if conflicts else 0)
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
            start, end = _HEAD + wanted[0].name, f"{_HEAD}{wanted[-1].name} "
            limit = min(1000, 8 * len(wanted))
            rows = await self._records.scan(partition, start=start, end=end, limit=limit)
            by_key, last = (
                {row.key: row for row in rows},
                rows[-1].key if rows[limit - 1 :] else end,
            )
            covered = [change for change in wanted if _HEAD + change.name <= last]
            for change in covered:
                row = by_key.get(_HEAD + change.name)
                change.head = row and Head.read(row)
            del wanted[: len(covered)]
            if len(covered) < limit / 16:
                break

        async def get(change: Change) -> None:
            async with self._requests:
                row = await self._records.get(partition, _HEAD + change.name)
            change.head = row and Head.read(row)

        await all_of([get(change) for change in wanted])

    def _partition_of(self, name: str) -> str:
        return self._partitions[_partition_number(name)]

    # Looking and clearing

    async def states(self) -> AsyncIterator[KeyState]:
        """Every key that has work."""
        async for _, head in self._heads():
            left = max(0, head.until - await self._records.now())
            running = bool(head.holder and left)
            yield KeyState(head.key, head.items, running, head.attempts, 0 if running else left)

    async def packs(self, rows_per_key: int | None = None) -> AsyncIterator[Pack]:
        """The unfinished items of every key, each key's in order."""
        async for name, head in self._heads():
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
        async for rows in records.pages(partition, _HEAD, size=size, with_data=False):
            await records.commit(partition, [Write(row.key, None) for row in rows])
        async for rows in records.pages(partition, _PACK, size=size, with_data=False):
            names = dict.fromkeys(row.key.split(":")[1] for row in rows)
            looks = [Change(name, lambda head, now: None) for name in names]
            await self._read_heads(partition, looks)
            kept = tuple(f"{_PACK}{one.name}:{one.head.id}:" for one in looks if one.head)
            if writes := [Write(row.key, None) for row in rows if not row.key.startswith(kept)]:
                await records.commit(partition, writes)

    async def _heads(self) -> AsyncIterator[tuple[str, Head]]:
        for partition in self._partitions:
            with contextlib.suppress(TableNotFound):
                async for rows in self._records.pages(partition, _HEAD):
                    for row in rows:
                        yield row.key.removeprefix(_HEAD), Head.read(row)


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
        writes = [Write(_HEAD + change.name, data, version), *update.rows]
        size = self._size + sum(len(write.data or b"") for write in writes)
        is_full = len(self.writes) + len(writes) > MAX_WRITES_PER_COMMIT or size > MAX_COMMIT_BYTES
        if is_full or len(self.heads) >= most_keys:
            return False
        self.heads[change] = update.head, len(self.writes)
        self.writes += writes
        self._size = size
        return True


def is_key_name(name: str) -> bool:
    """Whether `key_part` could have given it. A turn's name is read from a message."""
    return _NAME.fullmatch(name) is not None


def messages_written(partition: str, writes: Sequence[Write]) -> Iterator[tuple[str, str]]:
    """The queue and the text of each pack that a commit stores, if it is a commit of keys."""
    feature, queue_name, *_ = [*partition.split(":"), ""]
    for key, data, _version in writes if feature == "keys" else ():
        if data and key.startswith(_PACK):
            yield queue_name, data.decode()
        elif data and (text := Head.read(Row(key, data, "")).pack):
            yield queue_name, text


def without_rows_before(name: str, head: Head, first: int) -> Update:
    """Delete the key's rows up to `first`, and the head too if no row and no holder is left."""
    numbers = range(head.first + bool(head.pack), first)
    deletes = [Write(_row_key(name, head, number), None) for number in numbers]
    if first >= head.next and not head.holder:
        return Update(None, deletes)
    return Update(head._replace(first=first, pack="" if first else head.pack), deletes)


def unfinished_parts(pack: Pack, head: Head) -> list[Pack]:
    """What is left of a key's first row. An item that has failed is apart, with its attempts."""
    # A damaged row reads as one item, which must not pass for finished.
    left = range(head.done, len(pack)) or range(len(pack))
    if not head.attempts:
        return [pack.piece(left)] if head.done else [pack]
    failed = replace(pack.piece(left[:1]), attempts=head.attempts, history=[list(head.history)])
    return [failed, *pack.pieces(left[1:], len(pack))]


class _Append(NamedTuple):
    pack: Pack
    keys: list[str]
    shard: int
    on_unconfirmed: Callable[[], None] | None
    failures: int
    """How many batches had failed when it began."""


class KeyWriter(InQueue):
    """The `Destination` that stores items under their keys, in the order of the calls.

    What it cannot find a key for goes to the queue as it is, and a listener deals with it.
    """

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys.client, 0)
        self._keys, self._queue = keys, keys.client.queue
        self._appends = _Batcher(self._store)
        self._open_keys: set[str] = set()
        self._failures, self._latest_keys = 0, 1

    async def put(
        self, shard: int, encoded: EncodedPack, due: Due, on_unconfirmed: Callable[[], None]
    ) -> tuple[str, float]:
        pack = encoded.pack
        if pack.turns or pack.job or pack.bare or not pack.bodies:
            return await super().put(shard, encoded, due, on_unconfirmed)
        keys, without_key = self._keys_of(pack)
        if keys:
            with_key = pack.piece(list(keys)) if without_key else pack
            await self.append(with_key, list(keys.values()), shard, on_unconfirmed)
        for rest in fit(pack.piece(without_key)) if without_key else ():
            await super().put(shard, rest, due, on_unconfirmed)
        return pack.ids[0], monotonic()

    def trigger_fields(self, work: Unreported, cover: float) -> dict[str, Any]:
        fields = super().trigger_fields(work, cover)
        if work.messages:  # Listeners and the agent size themselves by what can run at once.
            keys = min(work.items, self._latest_keys)
            fields |= {"payload_size": keys, "messages": math.ceil(keys / MAX_PACK_ITEMS)}
        # A turn that was sent earlier may be on any shard.
        return fields | {"stored_on": tuple(range(self._queue.shards))}

    async def append(
        self,
        pack: Pack,
        keys: list[str],
        shard: int,
        on_unconfirmed: Callable[[], None] | None = None,
    ) -> None:
        """Store each item under its key, and put the turns that are needed, with no trigger."""
        if not self._appends.open or len(self._open_keys) >= _MAX_KEYS_PER_BATCH:
            self._appends.open, self._open_keys = None, set()
        self._open_keys.update(keys)
        await self._appends.join([_Append(pack, keys, shard, on_unconfirmed, self._failures)])

    def _keys_of(self, pack: Pack) -> tuple[dict[int, str], list[int]]:
        keys, without_key = {}, []
        decode, key_of = self._queue.codec.decode, self._queue.key_of
        for index, body in enumerate(pack.bodies):
            try:
                keys[index] = key_of(decode(body))
            except Exception:
                without_key.append(index)
        return keys, without_key

    async def _store(self, appends: list[_Append]) -> None:
        if not self._appends.open:
            self._open_keys = set()
        # Those that waited behind a failed batch must not overtake its items.
        if appends[0].failures != self._failures:
            raise Unavailable("the items before it could not be stored")
        turns: dict[str, str] = {}
        try:
            try:
                await self._append_rows(await self._rows_by_key(appends), turns)
            finally:  # A commit that got no answer may have been made.
                if turns and not _is_cancelled():
                    await self._put_turns(turns, appends[0])
        except Exception:
            self._failures += 1
            self._appends.open = None
            raise

    async def _rows_by_key(self, appends: list[_Append]) -> dict[str, list[EncodedPack]]:
        rows: defaultdict[str, list[EncodedPack]] = defaultdict(list)
        for pack, keys in _merged(appends):
            indexes: defaultdict[str, list[int]] = defaultdict(list)
            for index, key in enumerate(keys):
                indexes[key].append(index)
            for key, of_key in indexes.items():
                rows[key] += fit(pack.piece(of_key))

        async def move_to_blob(packs: list[EncodedPack], n: int) -> None:
            packs[n] = packs[n]._replace(text=await self._client.text_of(packs[n]))

        large = [(packs, n) for packs in rows.values() for n, p in enumerate(packs) if not p.text]
        await all_of([move_to_blob(*one) for one in large])
        return rows

    async def _append_rows(self, rows: dict[str, list[EncodedPack]], turns: dict[str, str]) -> None:
        most, self._latest_keys = _MAX_ROWS_PER_APPEND, len(rows)
        while rows:
            await self._keys.change(*[_append(key, one[:most], turns) for key, one in rows.items()])
            rows = {key: packs[most:] for key, packs in rows.items() if packs[most:]}

    async def _put_turns(self, turns: dict[str, str], append: _Append) -> None:
        # In this order, turns that are taken together share their reads and commits.
        names = sorted(turns, key=lambda name: (_partition_number(name), name))
        ids, bodies = [turns[name] for name in names], [name.encode() for name in names]
        await all_of(
            [
                self._client.put(append.shard, encoded, 0, append.on_unconfirmed)
                for encoded in fit(Pack(ids, wall_time(), bodies, turns=True))
            ]
        )


def _append(key: str, packs: list[EncodedPack], turns: dict[str, str]) -> Change:
    """The change that appends these rows. It adds to `turns` the turn that must follow, if any."""
    name, texts = key_part(key), [encoded.text or "" for encoded in packs]
    items = sum(len(encoded.pack) for encoded in packs)

    def decide(head: Head | None, now: float) -> Update:
        if head is None:
            shown = key[:_KEY_SHOWN].encode(errors="backslashreplace").decode()
            head = Head(
                shown, new_id(), pack=texts[0] if len(texts[0]) <= _MAX_BYTES_IN_HEAD else ""
            )
        if not head.turn:
            turns[name] = f"{head.id}.{new_id()[:8]}"
        elif now > head.until + _TURN_OVERDUE_AFTER and not head.resent:
            # Someone may have cleared the queue by hand. A second copy of a turn does no harm.
            turns[name], head = head.turn, head._replace(resent=True)
        elif turns.get(name) != head.turn:
            turns.pop(name, None)
        rows = [
            Write(_row_key(name, head, number), text.encode())
            for number, text in enumerate(texts, head.next)
            if number or not head.pack
        ]
        size = head.size + sum(map(len, texts))
        grown = head._replace(next=head.next + len(texts), added=head.added + items, size=size)
        return Update(grown, rows)

    return Change(name, decide, None, is_guessed=True)


def _merged(appends: list[_Append]) -> Iterable[tuple[Pack, list[str]]]:
    """Join neighbours that differ only in their items, so that a key's items share rows."""
    groups: list[list[_Append]] = []
    for append in appends:
        if groups and _may_merge(groups[-1][0].pack, append.pack):
            groups[-1].append(append)
        else:
            groups.append([append])
    for group in groups:
        packs = [append.pack for append in group]
        ids, bodies = [i for p in packs for i in p.ids], [b for p in packs for b in p.bodies]
        headers = None
        if any(pack.headers for pack in packs):
            headers = [h for pack in packs for h in pack.headers or [NO_HEADERS] * len(pack)]
        merged = replace(packs[0], ids=ids, bodies=bodies, headers=headers)
        yield merged, [key for append in group for key in append.keys]


def _may_merge(first: Pack, other: Pack) -> bool:
    if any(
        pack.blob or pack.bare or pack.history or b"\n" in pack.bodies[0] for pack in (first, other)
    ):
        return False
    one, two = (replace(p, ids=[], bodies=[], headers=None, enqueued=0) for p in (first, other))
    return one == two and abs(other.enqueued - first.enqueued) < 1


def _fail(changes: list[Change], error: WakeqError) -> None:
    for change in changes:
        change.error = error


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _partition_number(name: str) -> int:
    return zlib.crc32(name.encode()) % PARTITIONS


def _row_key(name: str, head: Head, number: int) -> str:
    return f"{_PACK}{name}:{head.id}:{number:012}"
