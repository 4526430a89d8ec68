"""The rows of a key, and what they mean. No I/O. See docs/wire-format.md for their fields."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import orjson

from pubsub.stores.base import (
    ABSENT,
    MAX_WRITES_PER_COMMIT,
    Row,
    Write,
)
from pubsub.wire import Pack
from triggers._runtime.text import describe
from triggers.errors import ConfigurationError

PARTITIONS = 8
"""Together they take most of an account's rate. Changing this would move keys that have work."""
MAX_ROWS_PER_TURN = MAX_WRITES_PER_COMMIT - 1

HEAD, PACK = "head:", "pack:"
_NAME = re.compile(r"[\w.~=-]{1,128}", re.ASCII)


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


def partition_number(name: str) -> int:
    return zlib.crc32(name.encode()) % PARTITIONS


def row_key(name: str, head: Head, number: int) -> str:
    return f"{PACK}{name}:{head.id}:{number:012}"


def is_key_name(name: str) -> bool:
    """Whether `key_part` could have given it. A turn's name is read from a message."""
    return _NAME.fullmatch(name) is not None


def messages_written(partition: str, writes: Sequence[Write]) -> Iterator[tuple[str, str]]:
    """The queue and the text of each pack that a commit stores, if it is a commit of keys."""
    feature, queue_name, *_ = [*partition.split(":"), ""]
    for key, data, _version in writes if feature == "keys" else ():
        if data and key.startswith(PACK):
            yield queue_name, data.decode()
        elif data and (text := Head.read(Row(key, data, "")).pack):
            yield queue_name, text


def without_rows_before(name: str, head: Head, first: int) -> Update:
    """Delete the key's rows up to `first`, and the head too if no row and no holder is left."""
    numbers = range(head.first + bool(head.pack), first)
    deletes = [Write(row_key(name, head, number), None) for number in numbers]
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
