"""A queue's declaration, and the names of the Azure queues behind it."""

import hashlib
import re
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, get_args, overload

from typing_extensions import TypeVar

from pubsub.codec import Codec, RawJson, codec_for
from pubsub.errors import InvalidItem
from pubsub.stores.rules import QUEUE_NAME
from triggers._runtime.text import describe
from triggers.events import MAX_SHARDS

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
R = TypeVar("R", default=Any)
Format = Literal["wakeq", "json", "base64", "text", "bytes"]

_SHARD_SUFFIX = re.compile(r"-shard-[0-9]+\Z")
_LONGEST_NAME = 63


class Queue(Generic[T, R]):
    """A name and an item type. Declaring one does no I/O; publishers and listeners share it.

    `id` gives each item an id of your own, such as an order number, so that a handler can recognise
    a repeat. `codec` carries a type that pydantic does not know. `key` gives each item a key,
    such as a customer's id, and items with the same key run in order. `result` is the type that a
    job's handler returns.

    `format` is for producers and consumers that are not wakeq. Each message is then one bare item:
    its JSON ("json"), that in base64 ("base64"), a `str` as it is ("text"), or `bytes` in base64
    ("bytes").
    """

    @overload
    def __init__(
        self,
        name: str,
        item_type: type[T],
        *,
        shards: int = 1,
        id: Callable[[T], object] | None = None,
        key: Callable[[T], str] | None = None,
        result: "TypeForm[R]" = ...,
        format: Format = "wakeq",
        codec: Codec[T] | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        item_type: "TypeForm[T]",
        *,
        shards: int = 1,
        id: Callable[[T], object] | None = None,
        key: Callable[[T], str] | None = None,
        result: "TypeForm[R]" = ...,
        format: Format = "wakeq",
        codec: Codec[T] | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        *,
        shards: int = 1,
        id: Callable[[T], object] | None = None,
        key: Callable[[T], str] | None = None,
        result: "TypeForm[R]" = ...,
        format: Format = "wakeq",
        codec: Codec[T],
    ) -> None: ...

    @overload
    def __init__(
        self: "Queue[Any, R]",
        name: str,
        *,
        shards: int = 1,
        id: Callable[[Any], object] | None = None,
        key: Callable[[Any], str] | None = None,
        result: "TypeForm[R]" = ...,
        format: Format = "wakeq",
    ) -> None: ...

    def __init__(
        self,
        name: str,
        item_type: object = Any,
        *,
        shards: int = 1,
        id: Callable[[T], object] | None = None,
        key: Callable[[T], str] | None = None,
        result: object = None,
        format: Format = "wakeq",
        codec: Codec[T] | None = None,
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
            raise TypeError(f"id must be a function from an item to its id, not {id!r}")
        if key is not None and not callable(key):
            raise TypeError(f"key must be a function from an item to a string, not {key!r}")
        if key is not None and format != "wakeq":
            raise ValueError(
                f"key= cannot be used with format={format!r}: other consumers could not read "
                "such a queue. Leave out format=; bare JSON that others put is still handled"
            )
        if key is not None and result is not None:
            raise ValueError(
                "key= cannot be used with result=, since a queue with a key takes no jobs. "
                "Give its handler an output= queue for the results"
            )
        if codec is not None and not isinstance(codec, Codec):
            raise TypeError(f"codec must be a Codec(encode, decode), not {type(codec).__name__}")
        carried = {"text": str, "bytes": bytes}.get(format)
        if carried and not codec and item_type not in (carried, Any, RawJson):
            raise TypeError(
                f"format={format!r} carries {carried.__name__} items, not {item_type!r}. "
                f"Declare the type {carried.__name__}, or pass a codec= that converts them"
            )
        self.name = name.lower()
        self.item_type = item_type
        self.shards = shards
        self.id = id
        self.key = key
        self.result_type = result
        self.format = format
        self.is_typed = codec is not None or item_type not in (Any, object, RawJson)
        """Whether publishing checks an item against a real item type."""
        self.own_codec = codec

    def __repr__(self) -> str:
        return f"Queue({self.name!r})"

    @cached_property
    def codec(self) -> Codec[T]:
        """Turns an item into the body that is stored, and back."""
        codec = codec_for(self.item_type, self.format, self.own_codec)

        def encode_if_it_has_a_key(item: T) -> bytes:
            body = codec.encode(item)
            self.key_of(codec.decode(body))  # The key is always that of what a handler would get.
            return body

        return Codec(encode_if_it_has_a_key, codec.decode) if self.key else codec

    def key_of(self, item: T) -> str:
        """The key that `key=` gives this item. Raises `InvalidItem` if it gives none."""
        assert self.key
        try:
            key = self.key(item)
        except Exception as error:
            raise InvalidItem(f"the queue's key= failed on it: {describe(error)}") from error
        if not isinstance(key, str):
            raise InvalidItem(
                f"the queue's key= must give a str, not {type(key).__name__}; wrap it in str()"
            )
        return key

    @cached_property
    def result_codec(self) -> Codec[R]:
        """Turns a job's result into what is stored, and back."""
        return codec_for(Any if self.result_type is None else self.result_type, "wakeq", None)

    @property
    def poison_name(self) -> str:
        return _derived_name(self.name, "poison")

    def shard_name(self, shard: int) -> str:
        """Shard 0 has the queue's own name, so a change in the shard count moves nothing."""
        return _derived_name(self.name, f"shard-{shard}") if shard else self.name

    def may_use_blob(self, blob: str) -> bool:
        """Whether a message of this queue may have that blob read and deleted.

        A blob goes with its item to the dead letters and back, so the two queues share their blobs.
        """
        owner = blob.partition("/")[0]
        return owner in (self.name, self.poison_name) or self.name == _derived_name(owner, "poison")


def _derived_name(queue: str, suffix: str) -> str:
    name = f"{queue}-{suffix}"
    if len(name) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(queue.encode()).hexdigest()[:8]
    return f"{queue[:44].rstrip('-')}-{digest}-{suffix}"


def require_queue(queue: object) -> None:
    if not isinstance(queue, Queue):
        raise TypeError(f"the first argument must be a Queue, not {type(queue).__name__}")
