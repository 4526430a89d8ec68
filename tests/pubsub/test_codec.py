"""What a handler gets equals what was published, or the item is refused."""

import itertools
import math
import traceback
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntFlag
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    field_serializer,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from pubsub import InvalidItem, Queue, codec

T = TypeVar("T")
SECRET = "hunter2-hunter2"


class Charge(BaseModel):
    account: str
    cents: int = 0


class Refund(BaseModel):
    account: str
    cents: int = 0


class Tipped(Charge):
    tip: int


class Box(BaseModel, Generic[T]):
    value: T


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow")
    account_name: str


class Lopsided(BaseModel):
    amount: int = Field(validation_alias="in", serialization_alias="out")


class Swapped(BaseModel):
    debit: int = Field(serialization_alias="credit")
    credit: int = Field(serialization_alias="debit")


class Strict(BaseModel, strict=True, extra="forbid"):
    amount: Decimal
    at: datetime
    raw: bytes
    embedded: Json[list[int]] = Field(default="[1]", validate_default=True)

    @computed_field
    def doubled(self) -> Decimal:
        return self.amount * 2


class Colour(Enum):
    RED = 1


class Rights(IntFlag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True, slots=True)
class Line:
    price: Decimal
    tags: frozenset[str]


class Row(TypedDict):
    day: date
    cells: list[int]


class Card(BaseModel):
    kind: Literal["card"] = "card"


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"


class Login(BaseModel):
    password: SecretStr


class Revealed(Login):
    @field_serializer("password", when_used="json")
    def _reveal(self, password):
        return password.get_secret_value()


@dataclass
class Careless:
    name: str
    password: SecretStr = field(compare=False)


class Excluding(BaseModel):
    note: str = Field(default="", exclude=True)


class Doubling(BaseModel):
    cents: Annotated[int, AfterValidator(lambda cents: cents * 2)]


def trip(item_type, item):
    coder = Queue("trip", item_type).codec
    body = coder.encode(item)
    assert b"\n" not in body
    return coder.decode(body)


def mutated(model, **changes):
    for name, value in changes.items():
        setattr(model, name, value)
    return model


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


NOON = datetime(2026, 3, 1, 12, 0, 0, 123456)


@pytest.mark.parametrize(
    ("item_type", "item"),
    [
        (Charge, Charge(account="a")),
        (Charge, mutated(Charge(account="a"), cents=7)),
        (Camel, Camel(accountName="a", more=[1])),
        (Lopsided, Lopsided(**{"in": 3})),
        (Swapped, Swapped(debit=1, credit=2)),
        (Strict, Strict(amount=Decimal("1.10"), at=NOON, raw=b"text")),
        (Strict, Strict(amount=Decimal("1.10"), at=NOON, raw=b"\xff\x00")),
        (RootModel[list[Charge]], RootModel[list[Charge]]([Charge(account="a")])),
        (Login, Login(password="")),
        (Revealed, Revealed(password=SECRET)),
        (Decimal, Decimal("0.100000000000000000000000000000000010")),
        (Decimal, Decimal("-0E-8")),
        (Decimal | float | int, Decimal("5")),
        (Decimal | float | int, 5.0),
        (Decimal | float | int, 5),
        (Card | Cash, Cash()),
        (Charge | None, None),
        (date, date(1, 1, 1)),
        (time, time(23, 59, 59, 999999)),
        (datetime, NOON),
        (timedelta, timedelta(days=-400, microseconds=1)),
        (UUID, UUID(int=7)),
        (bytes, bytes(range(256))),
        (bytes, b""),
        (Any, {"raw": b"\x80", "$bytes": "not alone"}),
        (Any, {"$bytes": "aGk="}),
        (Colour, Colour.RED),
        (Rights, Rights.READ | Rights.WRITE),
        (Line, Line(Decimal("2.50"), frozenset({"a"}))),
        (Row, {"day": date(2026, 1, 1), "cells": [1]}),
        (dict[int, tuple[str, int]], {1: ("a", 2)}),
        (int, 2**64 + 1),
        (Any, [-(10**400)]),
        (float, 0.1 + 0.2),
        (float, -0.0),
        (float, math.inf),
        (float, math.nan),
        (Box[float | None], Box[float | None](value=math.nan)),
        (Any, {"low": -math.inf, "gap": [math.nan]}),
        (str, "<a&b>]]>\x00\x1b\r\n\t\ufffe\uffff\ufffd\u2028\U0001f600 "),
        (str, "**********"),
        (Any, nested(codec.MAX_NESTING)),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_item_arrives_exactly_as_it_was_published(item_type, item):
    assert repr(trip(item_type, item)) == repr(item)


@pytest.mark.parametrize(
    "zone", [UTC, timezone(timedelta(hours=5, minutes=45)), ZoneInfo("Europe/London")]
)
@pytest.mark.parametrize("fold", [0, 1])
def test_a_time_keeps_its_instant_and_offset_even_in_the_hour_that_repeats(zone, fold):
    at = datetime(2026, 10, 25, 1, 30, tzinfo=zone, fold=fold)
    arrived = trip(Box[datetime], Box[datetime](value=at)).value
    assert (arrived.timestamp(), arrived.utcoffset()) == (at.timestamp(), at.utcoffset())


def test_a_dataclass_with_no_equality_of_its_own_is_carried():
    @dataclass(eq=False)
    class Plain:
        number: int

    assert trip(Plain, Plain(3)).number == 3


@pytest.mark.parametrize(
    ("item_type", "given", "arrives"),
    [
        (Charge, {"account": "a", "cents": "5"}, Charge(account="a", cents=5)),
        (Annotated[str, AfterValidator(str.strip)], " a ", "a"),
        (Box[int], Box(value=1), Box[int](value=1)),
    ],
)
def test_plain_data_is_validated_into_the_queues_type(item_type, given, arrives):
    assert trip(item_type, given) == arrives


def cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("item_type", "item", "reason"),
    [
        (Charge, "text", "not of the queue's type"),
        (Charge, Refund(account="a"), "not of the queue's type"),
        (Charge, Tipped(account="a", tip=1), "a Tipped, would arrive as a Charge"),
        (Box[Charge], Box[Charge](value=Tipped(account="a", tip=1)), "'value', a Tipped"),
        (Charge | Refund, Refund(account="a"), "a Refund, would arrive as a Charge"),
        (Charge, mutated(Charge(account="a"), cents="5"), "'cents', a str"),
        (Charge, mutated(Charge(account="a"), cents=0.5), "cents"),
        (Charge, Charge.model_construct(), "account"),
        (Doubling, Doubling(cents=1), "'cents' would differ"),
        (Excluding, Excluding(note="kept out"), "'note' would differ"),
        (Row, {"day": date.min, "cells": [], "tax": 1}, "'tax' is not in the queue's type"),
        (list[int], (n for n in range(3)), "iterator"),
        (Row, {"day": date.min, "cells": map(int, "123")}, "'cells' is an iterator"),
        (Any, itertools.repeat(1, 2), "iterator"),
        (Any, {"amount": Decimal("1.5")}, "'amount', a Decimal, would arrive as a str"),
        (Any, {1: "a"}, "would differ"),
        (Any, (1, 2), "a tuple, would arrive as a list"),
        (Any, object(), "unchanged"),
        (str, "lone \ud800", "surrogate|unicode"),
        (Any, {"lone \udfff": 1}, "unchanged"),
        (Any, nested(codec.MAX_NESTING + 5), "nested more than 200 deep"),
        (Any, nested(5000), "nested more than 200 deep"),
        (Any, cycle(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_an_item_that_would_change_is_refused_with_the_reason(item_type, item, reason):
    with pytest.raises(InvalidItem, match=reason):
        trip(item_type, item)


@pytest.mark.parametrize(
    ("item_type", "item"),
    [
        (Login, Login(password=SECRET)),
        (Login, {"password": SECRET}),
        (Charge, {"account": "a", "cents": SECRET}),
        (Careless, Careless("a", SecretStr(SECRET))),
        (SecretBytes, SecretBytes(SECRET.encode())),
        (Any, {"deep": [SecretStr(SECRET)]}),
    ],
)
def test_a_secret_is_refused_and_never_shown(item_type, item):
    with pytest.raises(InvalidItem) as refusal:
        trip(item_type, item)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_an_item_past_the_size_limit_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(codec, "MAX_ITEM_BYTES", 100)
    parsed = []
    watched = Annotated[str, AfterValidator(lambda text: parsed.append(text) or text)]
    with pytest.raises(InvalidItem, match="101 bytes as JSON; the limit is 100"):
        trip(watched, "x" * 99)
    assert not parsed
    assert trip(watched, "x" * 98) == "x" * 98


@pytest.mark.parametrize("item", [math.nan, math.inf, b"\xff"])
def test_a_bare_queue_refuses_what_plain_json_cannot_hold(item):
    with pytest.raises(InvalidItem):
        Queue("bare", Any, format="json").codec.encode(item)


class Private(BaseModel):
    _cache: int = 0


@pytest.mark.parametrize(
    ("item_type", "item", "place_and_fix"),
    [
        (list[Login], [Login(password=SECRET)], "'0.password'.*field_serializer"),
        (list[Excluding], [Excluding(note="a")], "'0.note'.*remove exclude="),
        (Private, mutated(Private(), _cache=1), "'_cache'.*make it a field"),
        (list[Charge], [Tipped(account="a", tip=1)], "'0'.*Name the subclass Tipped"),
        (list[Charge | Refund], [Refund(account="a")], "'0'.*Literal field"),
        (Any, {"a": [{"day": date.min}]}, "'a.0.day'.*Declare that place as date"),
        (Any, {"a": {1: 2}}, "'a'.*keys are strings"),
        (list[Doubling], [Doubling(cents=1)], "'0.cents'.*Validators run again"),
        (Row, {"day": date.min, "cells": [], "tax": 1}, "'tax'.*Add it to the type"),
    ],
)
def test_a_refusal_names_the_place_and_its_fix(item_type, item, place_and_fix):
    with pytest.raises(InvalidItem, match=place_and_fix):
        trip(item_type, item)
