"""Every release must open what earlier ones stored.

The samples in v<n>/ were written by format n's first code. Never regenerate or edit one: for a
new format, add a folder.
"""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from listener import Delivery
from pubsub import Admin, AsyncAdmin, Codec, DeadLetter, Depth, Queue, wire
from pubsub.stores.base import Message
from tests.stored_formats.items import BINARY, HEADERS, LARGE, MANY, ONE, TRACED_HEADERS, charges
from tests.support.virtual import World, virtual
from tests.support.waiting import until
from triggers import CloudQueueWorkDetectedTriggerEvent

SAMPLES = Path(__file__).parent / "v1"
WRITTEN_AT = datetime.fromtimestamp(1_750_000_000, UTC)


def sample(name, version=1):
    return (SAMPLES.with_name(f"v{version}") / name).read_bytes()


async def put(world, queue, name, version=1):
    await world.store.create(queue)
    await world.store.put(queue, sample(name, version).decode())


def recording(app):
    handled = []

    @app.on(charges)
    async def record(charge, delivery: Delivery):
        handled.append((charge, delivery))

    return handled


async def drained(world):
    app = world.listener()
    handled = recording(app)
    await world.start(app)
    assert await world.admin.depth(charges) == Depth(0, 0, 0, 1)
    return handled


@pytest.mark.parametrize(
    ("name", "item", "delivery"),
    [
        ("text-message.txt", ONE, Delivery("c9022a74495529e673787790", 1, WRITTEN_AT)),
        ("tagged-item.txt", BINARY, Delivery("941359ce35ae2cde89f86c76", 1, WRITTEN_AT)),
        (
            "retried-item.txt",
            ONE,
            Delivery("ae27fba66636044260dded3a", 2, datetime.fromtimestamp(1_750_000_028.5, UTC)),
        ),
    ],
)
@virtual
async def test_a_message_gives_its_item_id_attempt_and_time(world, name, item, delivery):
    await put(world, "charges", name)
    assert await drained(world) == [(item, delivery)]


@virtual
async def test_a_compressed_pack_gives_all_its_items(world):
    await put(world, "charges", "zlib-pack.txt")
    handled = await drained(world)
    assert {int(delivery.id.split("-")[1]): item for item, delivery in handled} == dict(
        enumerate(MANY)
    )
    assert len(handled) == len(MANY)


@pytest.mark.parametrize("name", ["bare-json.txt", "bare-base64.txt"])
@virtual
async def test_a_bare_message_gives_its_item(world, name):
    await put(world, "charges", name)
    assert [item for item, _ in await drained(world)] == [ONE]


@virtual
async def test_a_blob_reference_gives_the_item_in_its_blob(world):
    await world.blobs.put("charges/2e029e67cc6450237153287fc7dd257c", sample("blob.txt"))
    await put(world, "charges", "blob-reference.txt")
    assert await drained(world) == [(LARGE, Delivery("8d09478db7a0a7d05594661d", 1, WRITTEN_AT))]
    assert not [blob async for blob in world.blobs.scan("charges")]


@virtual
async def test_a_dead_letter_is_listed_and_redriven(world):
    await put(world, "charges-poison", "dead-letter.txt")
    item_id, reason = "b9b96ceda0a6d892ae607c4c", "Reject: no such account"
    assert await world.admin.dead_letters(charges) == [
        DeadLetter("charges", item_id, reason, 1, WRITTEN_AT, WRITTEN_AT, sample("bare-json.txt"))
    ]
    await world.admin.redrive(charges)
    assert await drained(world) == [(ONE, Delivery(item_id, 1, WRITTEN_AT))]


@virtual
async def test_a_trigger_wakes_a_sleeping_listener(world):
    app, heard = world.listener(), []
    handled = recording(app)

    async def hear(event):
        heard.append(event)

    app.events.subscribe(hear, CloudQueueWorkDetectedTriggerEvent)
    await world.start(app)
    await put(world, "charges", "zlib-pack.txt")
    await world.bus.send("embedded/charges", sample("trigger.json"))
    await until(lambda: len(handled) == len(MANY))
    assert [(t.payload_size, t.messages, t.shards, t.stored_on) for t in heard] == [
        (300, 1, 2, (0,))
    ]


async def test_a_folder_opens_with_its_shards_leases_delays_blobs_and_dead_letters(tmp_path):
    folder = shutil.copytree(SAMPLES / "folder", tmp_path / "wakeq")
    with Admin(storage=folder) as admin:
        depth = admin.depth(charges)
        assert (depth.messages, depth.dead_letters, depth.shards) == (4, 1, 2)
        assert admin.redrive(charges) == 1
    async with World() as world, AsyncAdmin(storage=folder) as admin:
        app = world.listener(storage=folder)
        handled = recording(app)
        world.serve(app)

        async def is_empty():
            return await admin.depth(charges) == Depth(0, 0, 0, 2)

        await until(is_empty)
    assert sorted((item for item, _ in handled), key=lambda c: c.amount) == [
        ONE,
        BINARY,
        LARGE,
        *MANY,
    ]


@pytest.mark.parametrize(
    "name", ["text-message.txt", "tagged-item.txt", "blob-reference.txt", "dead-letter.txt"]
)
def test_a_message_with_no_headers_is_still_written_byte_for_byte_as_format_1(name):
    text = sample(name).decode()
    assert wire.encode(wire.decode(Message("m1", text, "", 1, 0))) == text


@pytest.mark.parametrize(
    ("name", "items", "headers"),
    [
        ("text-message.txt", [ONE], [HEADERS]),
        ("shared-headers.txt", MANY, [HEADERS] * len(MANY)),
        ("mixed-headers.txt", MANY[:4], [HEADERS, {}, TRACED_HEADERS, HEADERS]),
    ],
)
@virtual
async def test_a_format_2_message_gives_each_item_its_headers(world, name, items, headers):
    await put(world, "charges", name, version=2)
    waiting = await world.admin.peek(charges, 1000)
    assert [item.headers for item in waiting] == headers
    assert [charges.codec.decode(item.body) for item in waiting] == items
    assert sorted((item for item, _ in await drained(world)), key=lambda c: c.amount) == items


@virtual
async def test_a_format_2_blob_reference_gives_its_headers_and_its_item(world):
    await world.blobs.put("charges/2e029e67cc6450237153287fc7dd257c", sample("blob.txt"))
    await put(world, "charges", "blob-reference.txt", version=2)
    assert [item.headers for item in await world.admin.peek(charges)] == [HEADERS]
    assert [item for item, _ in await drained(world)] == [LARGE]


@virtual
async def test_a_format_2_dead_letter_is_listed_and_redriven_with_its_headers(world):
    await put(world, "charges-poison", "dead-letter.txt", version=2)
    [letter] = await world.admin.dead_letters(charges)
    assert (letter.reason, letter.headers) == ("Reject: no such account", HEADERS)
    await world.admin.redrive(charges)
    [item] = await world.admin.peek(charges)
    assert (item.id, item.body, item.headers) == (letter.id, sample("bare-json.txt"), HEADERS)


@virtual
async def test_an_item_from_a_codec_gives_its_bytes(world):
    await put(world, "charges", "codec-item.txt", version=2)
    queue = Queue("charges", codec=Codec(bytes, list))
    [item] = await world.admin.peek(queue)
    assert queue.codec.decode(item.body) == [0, 10, 255]


@virtual
async def test_a_dead_letter_that_was_bare_is_redriven_bare(world):
    await put(world, "charges-poison", "bare-dead-letter.txt", version=2)
    await world.admin.redrive(charges)
    assert [message.text for message in await world.store.peek("charges", 32)] == ["eyJhIjogMX0="]
