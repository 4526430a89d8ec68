"""The events that travel on a bus, and the envelope that carries them."""

from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic_core import to_json

from triggers.bus import MAX_EVENT_BYTES

MAX_COVER = 10.0
MAX_SHARDS = 64
_MAX_DUE = 8 * 24 * 3600

E = TypeVar("E", bound=BaseModel)


class CloudQueueWorkDetectedTriggerEvent(BaseModel):
    """Says that work has been stored in a queue, or that the queue's records have changed."""

    model_config = ConfigDict(frozen=True)

    storage_account: str = Field(max_length=255)
    queue_name: str = Field(max_length=63)
    payload_size: int = Field(default=0, ge=0, lt=2**53)
    """Items stored since the sender's last trigger, or expected soon."""
    messages: int = Field(default=0, ge=0, lt=2**53)
    """The messages that hold those items; 0 if unknown."""
    cover: float = Field(default=0, ge=0, le=MAX_COVER)
    """For this many seconds, the sender may store more work without another trigger."""
    shards: int = Field(default=1, ge=1, le=MAX_SHARDS)
    stored_on: tuple[Annotated[int, Field(ge=0, lt=MAX_SHARDS)], ...] = ()
    """The shards that got the work; empty means any."""
    only_stored_on: bool = False
    """The cover too is only for the shards in `stored_on`, and no other needs to be counted."""
    due_in: float = Field(default=0, ge=0, le=_MAX_DUE)
    """For delayed work: seconds until the first item is due."""
    due_until: float = Field(default=0, ge=0, le=_MAX_DUE, validate_default=True)
    """For delayed work: seconds until the last covered item is due."""
    timer_in: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Timers were stored, and none that this trigger covers is due sooner than in so many seconds.

    Read the timers once the cover has ended. An alarm that is set for between then and `timer_in`
    does that anyway.
    """
    state_changed: bool = False
    """Its pause, its schedule, one of its jobs or its limit's permits changed. Read them now."""

    @property
    def is_about_records(self) -> bool:
        """No message was stored, so this trigger is no reason to read or count the queue."""
        return self.state_changed or self.timer_in is not None

    # Fields that contradict each other are corrected. Refusing the trigger would strand its work.

    @field_validator("stored_on")
    @classmethod
    def _only_real_shards(cls, stored_on: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if max(stored_on, default=0) >= info.data.get("shards", 1):
            return ()
        return tuple(dict.fromkeys(stored_on))

    @field_validator("due_until")
    @classmethod
    def _not_before_the_first(cls, due_until: float, info: ValidationInfo) -> float:
        return max(due_until, float(info.data.get("due_in", 0)))


class LinkUp(BaseModel, frozen=True):
    """This process's subscription is live. Events sent before now may have been missed."""


class LinkDown(BaseModel, frozen=True):
    """This process may miss events until the next `LinkUp`."""

    reason: str


class Envelope(BaseModel, frozen=True):
    """What a bus message holds."""

    version: Literal[1] = 1
    sender: str
    type: str
    event: Any


def event_in(envelope: Envelope, event_type: type[E]) -> E:
    """Raises `ValueError` if the envelope's event is not a valid one of this type."""
    # A strict model accepts dates and decimals as text only when it reads JSON.
    return event_type.model_validate_json(to_json(envelope.event), by_name=True)


def encode_event(event: BaseModel, sender: str) -> bytes:
    if not isinstance(event, BaseModel):
        raise TypeError(f"an event must be a pydantic model, not {type(event).__name__}")
    name = type(event).__name__
    fields = orjson.Fragment(event.model_dump_json(round_trip=True))
    body = orjson.dumps({"version": 1, "sender": sender, "type": name, "event": fields})
    if len(body) > MAX_EVENT_BYTES:
        raise ValueError(
            f"this {name} is {len(body):,} bytes and an event may have {MAX_EVENT_BYTES:,}; "
            "publish large data to a queue"
        )
    return body


def decode_envelope(body: bytes) -> Envelope:
    """Raises `ValueError` for anything but an envelope."""
    if len(body) > MAX_EVENT_BYTES:
        raise ValueError(f"{len(body):,} bytes is past the limit of {MAX_EVENT_BYTES:,}")
    if body.startswith(b'"'):  # Node's SDK encodes a body as JSON even if it is JSON text already.
        return Envelope.model_validate_json(orjson.loads(body))
    return Envelope.model_validate_json(body)


def queue_subject(account: str, queue: str) -> str:
    return f"{account}/{queue}"


def type_subject(event_type: type[BaseModel]) -> str:
    return f"event:{event_type.__name__}"


def subject_of(event: BaseModel) -> str:
    """What subscriptions filter by: a trigger's queue, or any other event's type."""
    if type(event) is CloudQueueWorkDetectedTriggerEvent:
        return queue_subject(event.storage_account, event.queue_name)
    return type_subject(type(event))
