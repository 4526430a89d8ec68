"""Events, their envelope, and what the decoder makes of bad ones."""

import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, ValidationError, field_validator

from tests.triggers.recording import Deployed, trigger
from triggers import CloudQueueWorkDetectedTriggerEvent, LinkUp, MemoryBus
from triggers.events import decode_envelope, encode_event, event_in, subject_of
from triggers.observers import ObserverSet
from triggers.router import TriggerRouter


def envelope(extra="", type="CloudQueueWorkDetectedTriggerEvent", version=1):
    event = f'{{"storage_account":"acct","queue_name":"jobs"{extra and ","}{extra}}}'
    return f'{{"version":{version},"sender":"s","type":"{type}","event":{event}}}'.encode()


def decode(body, *observed):
    events, observers = [], ObserverSet()
    observers.subscribe(print, *observed)
    observers.deliver = lambda event: None
    TriggerRouter(MemoryBus(), observers, pytest.fail, events.append).on_message(body)
    return events


def test_the_envelope_names_its_sender_and_type():
    assert json.loads(encode_event(Deployed(version=3), "me")) == {
        "version": 1,
        "sender": "me",
        "type": "Deployed",
        "event": {"version": 3},
    }


def test_a_trigger_survives_encoding_and_is_frozen():
    sent = trigger(payload_size=9, cover=2.5, shards=4, stored_on=(1, 3), due_in=1, due_until=4)
    assert decode(encode_event(sent, "me")) == [sent]
    with pytest.raises(ValidationError):
        sent.cover = 0


def test_a_strict_event_keeps_its_aliases_dates_decimals_and_big_numbers():
    class Paid(BaseModel, strict=True):
        amount: Decimal = Field(alias="Amount")
        at: datetime
        serial: int

    sent = Paid(Amount=Decimal("0.10"), at=datetime(2024, 1, 2, tzinfo=UTC), serial=2**80)
    assert event_in(decode_envelope(encode_event(sent, "me")), Paid) == sent


def test_a_trigger_is_addressed_to_its_queue_and_any_other_event_to_its_type():
    class Special(CloudQueueWorkDetectedTriggerEvent): ...

    assert subject_of(trigger()) == "acct/jobs"
    assert subject_of(Deployed(version=1)) == "event:Deployed"
    assert subject_of(Special(storage_account="a", queue_name="q")) == "event:Special"


def test_only_small_models_can_be_sent():
    class Big(BaseModel):
        text: str

    with pytest.raises(TypeError, match="pydantic model"):
        encode_event({"version": 1}, "me")
    with pytest.raises(ValueError, match="publish large data to a queue"):
        encode_event(Big(text="x" * 70_000), "me")


def test_fields_from_a_newer_sender_are_ignored():
    assert decode(envelope('"priority":3')) == [trigger()]


BAD = {
    "empty": b"",
    "not text": b"\xff\xfe",
    "not an object": b"[]",
    "deep": b"[" * 30_000,
    "too big": envelope(f'"padding":"{"x" * 70_000}"'),
    "newer version": envelope(version=2),
    "unknown type": envelope(type="Nobody"),
    "terminal controls": envelope(type="\\u001b[2J\\n" * 900),
    "lone surrogate": envelope(type="\\ud800"),
    "link event": envelope(type="LinkUp"),
    "NaN cover": envelope('"cover":NaN'),
    "NaN as text": envelope('"due_in":"NaN"'),
    "endless cover": envelope('"cover":1e999'),
    "long cover": envelope('"cover":11'),
    "negative size": envelope('"payload_size":-1'),
    "huge size": envelope(f'"payload_size":{"9" * 400}'),
    "no shards": envelope('"shards":0,"stored_on":[0]'),
    "thousands of faults": envelope(f'"stored_on":{json.dumps(["x"] * 5000)}'),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_event_is_skipped_with_one_short_printable_line(name, caplog):
    assert decode(BAD[name], LinkUp) == []
    [line] = caplog.messages
    assert line.startswith("Skipped") and line.isprintable() and len(line) < 700


@pytest.mark.parametrize(
    ("fields", "stored_on", "due_until"),
    [
        ('"shards":2,"stored_on":[1,63]', (), 0),
        (f'"shards":2,"stored_on":{[1] * 10_000}', (1,), 0),
        ('"due_in":5', (), 5),
        ('"due_in":5,"due_until":2', (), 5),
    ],
    ids=["no such shard", "repeated shard", "no due_until", "due_until too early"],
)
def test_a_trigger_with_contradictory_hints_still_wakes(fields, stored_on, due_until):
    [event] = decode(envelope(fields))
    assert (event.stored_on, event.due_until) == (stored_on, due_until)


def test_a_users_validator_may_raise_anything(caplog):
    class Touchy(BaseModel):
        queue_name: str

        @field_validator("queue_name")
        @classmethod
        def explode(cls, value):
            raise KeyError("boom")

    assert decode(envelope(type="Touchy"), Touchy) == []
    assert "boom" in caplog.text


def test_mutated_triggers_never_raise(caplog):
    caplog.set_level("ERROR", "wakeq.bus")
    chance, survivors = random.Random(1), []
    for _ in range(2000):
        body = bytearray(encode_event(trigger(cover=1, shards=4, stored_on=(1, 2), due_in=3), "me"))
        position = chance.randrange(len(body))
        body[position : position + chance.randrange(3)] = chance.choice([b"9", b"-", b'"', b"\0"])
        survivors += decode(bytes(body))
    assert survivors
    assert all(max(event.stored_on, default=0) < event.shards for event in survivors)
