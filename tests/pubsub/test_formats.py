"""Bare messages: other producers' text and bytes, and what becomes of those that do not fit."""

import asyncio
import base64
import gzip
import random

import pytest

from listener import Reject
from pubsub import AsyncAdmin, AsyncPublisher, InvalidItem, Queue, wire
from pubsub.codec import RawJson
from pubsub.errors import Unreadable
from pubsub.stores.base import Message
from pubsub.wire import Death, Pack
from tests.support.virtual import virtual

GUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
GZIPPED = gzip.compress(b"page", mtime=0)
TEXTS = ["scans/page 7.pdf", GUID, "<a>&amp;</a>", '{"a": 1}', '"a"', "eyJhIjogMX0=", "47e9120553"]
TEXTS += ["", " ", " two\nlines\t\n", "\ufeffZoë", "wakeq:", "codec:AA=="]
BYTES = [GZIPPED, b"", b"\n\xff\x00", b'{"a": 1}', b"wakeq:1:", base64.b64decode("1234")]
FROM_THE_CLI = Queue("jobs", RawJson)


def in_base64(data):
    return base64.b64encode(data).decode()


CASES = [("text", TEXTS, TEXTS), ("bytes", BYTES, list(map(in_base64, BYTES)))]
each_format = pytest.mark.parametrize(("format", "items", "texts"), CASES, ids=["text", "bytes"])


def read(text, queue):
    return wire.decode(Message("m1", text, "", 1, 5.0), queue)


async def put(world, name, *texts):
    await world.store.create(name)
    for text in texts:
        await world.store.put(name, text)


async def texts_in(store, name):
    return sorted(message.text for message in await store.peek(name, 32))


async def drain(world, queue, handle, **options):
    app = world.listener()

    @app.on(queue, **options)
    async def handler(item):
        return handle(item)

    serving = world.serve(app)
    await world.asleep(app)
    app.stop()
    await serving


def reject(item):
    raise Reject("no")


@each_format
async def test_a_published_item_is_the_whole_message(any_storage, queue_name, format, items, texts):
    queue, (store, blobs) = Queue(queue_name, format=format), any_storage.connect()
    settings = {"storage": any_storage, "bus": "none"}
    async with AsyncPublisher(**settings) as publisher, AsyncAdmin(**settings) as admin:
        await publisher.publish(queue, items[0])
        await publisher.publish_many(queue, items[1:])
        stored, waiting = await texts_in(store, queue_name), await admin.peek(queue)
    await asyncio.gather(store.close(), blobs.close())
    assert stored == sorted(texts)
    assert sorted(queue.codec.decode(item.body) for item in waiting) == sorted(items)


@each_format
@virtual
async def test_a_handler_gets_and_outputs_each_item_as_it_is(world, format, items, texts):
    await put(world, "jobs", *texts)
    seen, output = [], Queue("copies", format=format)
    await drain(world, Queue("jobs", format=format), lambda x: seen.append(x) or x, output=output)
    assert sorted(seen) == sorted(items)
    assert await texts_in(world.store, "copies") == sorted(texts)


@pytest.mark.parametrize(
    ("format", "texts"),
    [
        ("text", [*TEXTS, random.Random(0).randbytes(32_768).hex()]),
        ("bytes", [*map(in_base64, [*BYTES, random.Random(0).randbytes(49_152)]), GUID]),
        ("json", ['{"a":\n1}', "eyJhIjogMX0=", GUID]),
        ("base64", ['{"a": 1}', "eyJhIjogMX0="]),
        ("wakeq", [GUID, "47e9120553", "wakeq:1:zlib:AAAA"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@virtual
async def test_a_redrive_restores_a_bare_message_without_knowing_the_format(world, format, texts):
    await put(world, "jobs", *texts)
    await drain(world, Queue("jobs", format=format), reject)
    assert await world.admin.redrive(FROM_THE_CLI) == len(texts)
    assert await texts_in(world.store, "jobs") == sorted(texts)
    assert not [blob async for blob in world.blobs.scan("jobs")]


@virtual
async def test_a_readable_bare_message_on_a_default_queue_keeps_its_id_through_a_redrive(world):
    await put(world, "jobs", '{"a": 1}', "eyJhIjogMX0=")
    await drain(world, Queue("jobs"), reject)
    ids = {letter.id for letter in await world.admin.dead_letters(FROM_THE_CLI)}
    assert await world.admin.redrive(FROM_THE_CLI) == 2
    waiting = await world.admin.peek(FROM_THE_CLI)
    assert {(item.id, item.body) for item in waiting} == {(id, b'{"a": 1}') for id in ids}


@each_format
@virtual
async def test_a_dead_letter_gives_its_item(world, format, items, texts):
    queue = Queue("jobs", format=format)
    await put(world, "jobs", *texts)
    await drain(world, queue, reject)
    letters = await world.admin.dead_letters(queue)
    assert sorted(queue.codec.decode(letter.body) for letter in letters) == sorted(items)


@virtual
async def test_the_first_releases_dead_letters_are_redriven_in_the_form_that_is_known(world):
    unreadable = Death("the message is neither a wakeq message, JSON, nor base64 of JSON", 9)
    packs = [
        Pack(["m1"], 1, [GUID.encode()], death=unreadable),
        Pack(["m2"], 1, [b'{"a": 1}'], attempts=1, death=Death("Reject: no", 9)),
    ]
    await put(world, "jobs-poison", *map(wire.encode, packs))
    await world.admin.redrive(FROM_THE_CLI, ["m1"])
    await world.admin.redrive(Queue("jobs", format="base64"), ["m2"])
    assert await texts_in(world.store, "jobs") == [GUID, "eyJhIjogMX0="]


@virtual
async def test_without_a_format_the_reason_names_both_and_following_it_works(world):
    texts = ["scans/page 7.pdf", GUID, "<a/>", in_base64(GZIPPED), "scan", "", "47e9120553"]
    await put(world, "jobs", *texts)
    seen = []
    await drain(world, Queue("jobs"), seen.append)
    reasons = [letter.reason for letter in await world.admin.dead_letters(FROM_THE_CLI)]
    assert (seen, len(reasons)) == ([], len(texts))
    assert all('format="text"' in reason and 'format="bytes"' in reason for reason in reasons)
    await world.admin.redrive(FROM_THE_CLI)
    await drain(world, Queue("jobs", str, format="text"), seen.append)
    assert sorted(seen) == sorted(texts)


@pytest.mark.parametrize(
    "text",
    [
        *["47e9120553", "-47E9120553", "12345678e1", "0e12345678", "1e-999", "NaN", "Infinity"],
        *["20240101.123456789012345", "0.0e" + "9" * 30, in_base64(b"47e9120553")],
    ],
)
def test_a_bare_number_that_overflows_or_changes_is_unreadable(text):
    with pytest.raises(Unreadable, match=r'overflows or changes.*format="text"'):
        read(text, Queue("jobs"))


@pytest.mark.parametrize(
    "text", ["0", "1" * 40, "0.1", "1.50", "-2.5e-7", "1e+21", "1e21", " 1.0E3"]
)
def test_a_bare_number_that_keeps_its_value_is_an_item(text):
    assert read(text, Queue("jobs")).bodies == [text.encode()]


@pytest.mark.parametrize("text", ['{"id": 47e9120553}', '[[-1E+400], "Infinity"]'])
def test_a_number_that_overflows_inside_a_bare_item_is_unreadable(text):
    with pytest.raises(Unreadable, match="in quotes"):
        read(text, Queue("jobs"))


@pytest.mark.parametrize("text", ['{"id": "47e9120553"}', '[1e300, Infinity, "e999"]'])
def test_a_bare_item_in_which_nothing_overflows_is_an_item(text):
    assert read(text, Queue("jobs")).bodies == [text.encode()]


def test_an_item_type_decides_what_a_bare_number_means():
    assert read("0.10000000000000001", Queue("jobs", float)).bodies == [b"0.10000000000000001"]
    for text, item_type in [("1e999", float), ("1234567890", str)]:
        with pytest.raises(Unreadable, match='format="text"'):
            read(text, Queue("jobs", item_type))


@pytest.mark.parametrize(
    ("format", "item", "reason"),
    [
        ("text", "a\x00", r'U\+0000 at position 1.*format="bytes" can'),
        ("text", "a\r\n", r"U\+000D"),
        ("text", "\uffff", r"U\+FFFF"),
        ("text", "\ud800", "lone surrogate"),
        ("text", "wakeq:1:text:", "taken for a wakeq message"),
        ("text", "é" * 32_769, "65,538 bytes"),
        ("text", b"a", "carries a str, not a bytes"),
        ("bytes", "a", "carries bytes, not a str"),
        ("bytes", bytes(49_153), "65,540 bytes"),
    ],
    ids=lambda value: ascii(value)[:20],
)
@virtual
async def test_what_a_format_cannot_carry_is_refused_by_name(world, format, item, reason):
    with pytest.raises(InvalidItem, match=reason):
        await world.publisher.publish(Queue("jobs", format=format), item)
    assert not world.made("put")


def test_a_format_refuses_an_item_type_that_it_cannot_carry():
    with pytest.raises(TypeError, match="carries str items"):
        Queue("jobs", int, format="text")


def test_json_in_a_pack_is_not_taken_for_text():
    with pytest.raises(Unreadable, match="same format for its publishers"):
        read(wire.encode(Pack(["a"], 1, [b'"quoted"'])), Queue("jobs", format="text"))


def test_a_time_in_milliseconds_is_named():
    with pytest.raises(Unreadable, match=r"enqueued.*looks like milliseconds"):
        read('wakeq:1:text:{"ids":["a"],"enqueued":1750000000000}\n1', None)
