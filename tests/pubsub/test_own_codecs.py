"""`Queue(codec=...)` carries types that pydantic does not know."""

import io
import json
import random

import attrs
import numpy as np
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from pydantic import BaseModel

from pubsub import Codec, InvalidItem, Queue, wire
from pubsub.stores.base import Message
from tests.support.virtual import virtual


@attrs.define
class Point:
    x: int
    label: str


def point_to_json(point):
    return json.dumps(attrs.asdict(point), indent=1).encode()


def save(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


POINTS = Codec(point_to_json, lambda data: Point(**json.loads(data)))
ARRAYS = Codec(save, lambda data: np.load(io.BytesIO(data)))
PROTOBUF = Codec(BytesValue.SerializeToString, BytesValue.FromString)
LARGE = random.Random(0).randbytes(100_000)


@pytest.mark.parametrize(
    ("codec", "format", "items"),
    [
        (POINTS, "wakeq", [Point(n, "a\nb") for n in range(50)]),
        (ARRAYS, "wakeq", [np.arange(n * 6).reshape(n, 6) for n in range(50)]),
        (PROTOBUF, "wakeq", [BytesValue(value=data) for data in (b"", b"\n\xff", LARGE, b"1")]),
        (PROTOBUF, "bytes", [BytesValue(value=data) for data in (b"\n\xff", b"1")]),
        *[
            (POINTS, format, [Point(1, "a"), Point(2, "b")])
            for format in ("json", "base64", "text")
        ],
    ],
)
@virtual
async def test_items_survive_packs_blobs_and_a_retry(world, codec, format, items):
    queue = Queue("jobs", type(items[0]), codec=codec, format=format)
    app, failed, handled = world.listener(), set(), []

    @app.on(queue, retry_delay=1)
    async def handle(item):
        if (data := codec.encode(item)) not in failed:
            failed.add(data)
            raise OSError
        handled.append(data)

    await world.publisher.publish(queue, items[0])
    await world.publisher.publish_many(queue, items[1:])
    await world.start(app)
    assert sorted(handled) == sorted(map(codec.encode, items))


@pytest.mark.parametrize("data", [b"1", LARGE], ids=["small", "large"])
@virtual
async def test_a_listener_that_reads_only_format_1_leaves_the_item_alone(world, data):
    await world.publisher.publish(Queue("jobs", codec=PROTOBUF), BytesValue(value=data))
    [message] = await world.store.peek("jobs", 1)
    rewritten = wire.encode(wire.decode(message).piece([0]))
    assert message.text.startswith("wakeq:2:") and rewritten.startswith("wakeq:2:")


def test_another_programs_protobuf_is_read():
    queue = Queue("jobs", codec=PROTOBUF, format="bytes")
    [body] = wire.decode(Message("m1", "CgJoaQ==", "", 1, 0), queue).bodies
    assert queue.codec.decode(body).value == b"hi"


def test_queues_with_and_without_a_codec_refuse_each_others_items():
    plain, own = Queue("jobs").codec, Queue("jobs", codec=Codec(bytes, bytes)).codec
    with pytest.raises(ValueError, match="was written by a codec"):
        plain.decode(own.encode(b"1"))
    with pytest.raises(ValueError, match="not written by a codec"):
        own.decode(plain.encode(1))


@pytest.mark.parametrize(
    ("codec", "format", "item", "reason"),
    [
        (POINTS, "wakeq", 5, "codec= failed on it"),
        (Codec(json.dumps, json.loads), "wakeq", 5, "must return bytes, not str"),
        (Codec(bytes, json.loads), "wakeq", b"{", "JSONDecodeError"),
        (ARRAYS, "wakeq", [1], "is a list, and the queue's codec= would deliver a ndarray"),
        (ARRAYS, "text", np.ones(1), 'format="bytes" can'),
        (ARRAYS, "json", np.ones(1), 'format="bytes" can'),
    ],
)
def test_an_item_that_the_codec_cannot_carry_is_refused(codec, format, item, reason):
    with pytest.raises(InvalidItem, match=reason):
        Queue("jobs", codec=codec, format=format).codec.encode(item)


@pytest.mark.parametrize("item_type", [Point, np.ndarray, BytesValue, list[Point]])
def test_an_unknown_item_type_is_told_to_use_a_codec(item_type):
    with pytest.raises(TypeError, match=r"codec=Codec\(encode, decode\)") as refusal:
        Queue("jobs", item_type).codec  # noqa: B018
    assert "arbitrary_types_allowed" not in str(refusal.value)


def test_a_value_of_an_unknown_type_is_found_in_its_item():
    class Scan(BaseModel, arbitrary_types_allowed=True):
        pages: list[np.ndarray]

    for queue, item in [
        (Queue("jobs", Scan), Scan(pages=[np.ones(2)])),
        (Queue("jobs"), {"pages": [np.ones(2)]}),
    ]:
        with pytest.raises(InvalidItem, match=r"'pages.0' is a ndarray.*codec=Codec"):
            queue.codec.encode(item)


def test_only_a_codec_of_two_functions_is_accepted():
    with pytest.raises(TypeError, match="must be a Codec"):
        Queue("jobs", codec=json)
    with pytest.raises(TypeError, match="two functions"):
        Codec(bytes, None)
