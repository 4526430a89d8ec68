"""A queue's declaration, and the names of the Azure queues behind it."""

import hashlib
import re
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, get_args, overload

from pubsub.codec import Codec, codec_for
from pubsub.stores.rules import QUEUE_NAME
from triggers.events import MAX_SHARDS

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
Format = Literal["wakeq", "json", "base64"]

_SHARD_SUFFIX = re.compile(r"-shard-[0-9]+\Z")
_LONGEST_NAME = 63


class Queue(Generic[T]):
    """A name and an item type. Declaring one does no I/O; publishers and listeners share it.

    `id` gives each item an id of your own, such as an order number, so that a handler can recognise
    a repeat. `format` may be "json" or "base64", for consumers that are not wakeq: each message is
    then one bare item.
    """

    @overload
    def __init__(
        self,
        name: str,
        item_type: type[T],
        *,
        shards: int = 1,
        id: Callable[[T], object] | None = None,
        format: Format = "wakeq",
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        item_type: "TypeForm[T]",
        *,
        shards: int = 1,
        id: Callable[[T], object] | None = None,
        format: Format = "wakeq",
    ) -> None: ...

    @overload
    def __init__(
        self: "Queue[Any]",
        name: str,
        *,
        shards: int = 1,
        id: Callable[[Any], object] | None = None,
        format: Format = "wakeq",
    ) -> None: ...

    def __init__(
        self,
        name: str,
        item_type: object = Any,
        *,
        shards: int = 1,
        id: Callable[[T], object] | None = None,
        format: Format = "wakeq",
    ) -> None:
        if not (isinstance(name, str) and name.isascii() and QUEUE_NAME.fullmatch(name.lower())):
            raise ValueError(
                f"{name!r} is no queue name: use 3 to 63 letters, digits and single hyphens, "
                "with no hyphen at either end"
            )
        if suffix := _SHARD_SUFFIX.search(name.lower()):
            raise ValueError(
                f"{name!r} is no queue name: one that ends in -shard-<number> is a shard, which "
                f"the listeners of {name[: suffix.start()]!r} would drain. Choose another name"
            )
        if not (type(shards) is int and 1 <= shards <= MAX_SHARDS):
            raise ValueError(f"shards must be from 1 to {MAX_SHARDS}, not {shards!r}")
        if format not in get_args(Format):
            raise ValueError(f"format must be one of {get_args(Format)}, not {format!r}")
        if id is not None and not callable(id):
            raise TypeError(f"id must be a function from an item to its key, not {id!r}")
        self.name = name.lower()
        self.item_type = item_type
        self.shards = shards
        self.id = id
        self.format = format

    def __repr__(self) -> str:
        return f"Queue({self.name!r})"

    @cached_property
    def codec(self) -> Codec[T]:
        return codec_for(self.item_type, plain_json=self.format != "wakeq")

    @property
    def poison_name(self) -> str:
        return self._derived_name("poison")

    def shard_name(self, shard: int) -> str:
        """Shard 0 has the queue's own name, so a change in the shard count moves nothing."""
        return self._derived_name(f"shard-{shard}") if shard else self.name

    def _derived_name(self, suffix: str) -> str:
        name = f"{self.name}-{suffix}"
        if len(name) <= _LONGEST_NAME:
            return name
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:8]
        return f"{self.name[:44].rstrip('-')}-{digest}-{suffix}"


def require_queue(queue: object) -> None:
    if not isinstance(queue, Queue):
        raise TypeError(f"the first argument must be a Queue, not {type(queue).__name__}")
