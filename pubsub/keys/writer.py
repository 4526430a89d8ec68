"""Stores items under their keys, and puts the turns for those keys in the queue."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from pubsub.batching import Batcher
from pubsub.headers import NO_HEADERS
from pubsub.keys.rows import (
    Head,
    Update,
    partition_number,
    row_key,
)
from pubsub.keys.store import Change, Keys
from pubsub.packing import EncodedPack, fit, new_id
from pubsub.records import key_part
from pubsub.sender import Due, InQueue, Unreported
from pubsub.stores.base import (
    Write,
)
from pubsub.wire import MAX_PACK_ITEMS, Pack
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.tasks import all_of
from triggers.errors import Unavailable

_MAX_ROWS_PER_APPEND = 32
_MAX_BYTES_IN_HEAD = 1024
_MAX_KEYS_PER_BATCH = 4000
_KEY_SHOWN = 200
_TURN_OVERDUE_AFTER = 3600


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
        self._appends = Batcher(self._store)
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
        if not self._appends.is_open or len(self._open_keys) >= _MAX_KEYS_PER_BATCH:
            self._appends.start_anew()
            self._open_keys = set()
        self._open_keys.update(keys)
        await self._appends.join(_Append(pack, keys, shard, on_unconfirmed, self._failures))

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
        if not self._appends.is_open:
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
            self._appends.start_anew()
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
        names = sorted(turns, key=lambda name: (partition_number(name), name))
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
            Write(row_key(name, head, number), text.encode())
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


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
