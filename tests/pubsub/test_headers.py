"""Headers: what a publisher accepts, and what the admin shows and keeps."""

import asyncio
import dataclasses
import enum
import json
import pickle
import random
import threading
from contextvars import ContextVar

import pytest

from pubsub import Admin, AsyncPublisher, InvalidItem, Publisher, Queue, wire
from pubsub.headers import MAX_HEADER_BYTES, NO_HEADERS, check_headers, with_trace
from pubsub.stores.embedded import MemoryStorage
from pubsub.wire import Death, Pack
from tests.pubsub.publishing import packs_in, slow_puts
from tests.support.virtual import virtual

numbers = Queue("numbers", int)
tenant = ContextVar("tenant")


async def stored_headers(world, queue=numbers):
    return [item.headers for item in await world.admin.peek(queue, 10_000)]


@virtual
async def test_items_that_share_a_message_keep_their_own_headers(world):
    slow_puts(world, 0.01)
    given = [{"n": str(n)} if n % 3 else {} for n in range(30)]
    await asyncio.gather(
        *(world.publisher.publish(numbers, n, headers=given[n]) for n in range(30))
    )
    assert len(world.made("put")) < 10
    assert {int(i.body): i.headers for i in await world.admin.peek(numbers)} == dict(
        enumerate(given)
    )


@virtual
async def test_every_item_of_publish_many_gets_the_headers_as_they_were_at_the_call(world):
    headers = {"load": "7"}

    def rows():
        yield from range(1500)
        headers["load"] = "changed"
        yield from range(1000)

    await world.publisher.publish_many(numbers, rows(), headers=headers)
    assert await stored_headers(world) == [{"load": "7"}] * 2500


@virtual
async def test_an_item_in_a_blob_keeps_the_largest_headers(world):
    texts, headers = Queue("texts", str), {"h": "\0" * (MAX_HEADER_BYTES - 1)}
    await world.publisher.publish(texts, random.Random(0).randbytes(90_000).hex(), headers=headers)
    [item] = await world.admin.peek(texts)
    assert item.blob and item.headers == headers


@virtual
async def test_a_headers_function_sees_each_callers_context_and_the_call_overrides_it(world):
    def own():
        return {"tenant": tenant.get(), "by": "function"}

    async def publish_as(name, **options):
        tenant.set(name)
        await publisher.publish(numbers, 1, **options)
        await publisher.publish_many(numbers, [2], **options)

    async with AsyncPublisher(headers=own, **world.settings) as publisher:
        await asyncio.gather(publish_as("a"), publish_as("b", headers={"by": "call"}))
    seen = sorted((headers["tenant"], headers["by"]) for headers in await stored_headers(world))
    assert seen == [("a", "function")] * 2 + [("b", "call")] * 2


def test_a_blocking_publisher_calls_its_headers_function_on_the_callers_thread():
    settings, local = {"storage": MemoryStorage(), "bus": "none"}, threading.local()
    local.user = "ann"
    with Publisher(headers=lambda: {"user": local.user}, **settings) as publisher:
        publisher.publish(numbers, 1, headers={"n": "1"})
        publisher.publish_many(numbers, [2], headers={"n": "2"})
    with Admin(**settings) as admin:
        assert [item.headers for item in admin.peek(numbers)] == [
            {"user": "ann", "n": "1"},
            {"user": "ann", "n": "2"},
        ]


@pytest.mark.parametrize("nothing", [None, {}])
@virtual
async def test_with_no_headers_a_message_stays_in_format_1(world, nothing):
    async with AsyncPublisher(headers=lambda: nothing, **world.settings) as publisher:
        await publisher.publish(numbers, 1, headers=nothing)
        await publisher.publish_many(numbers, [2], headers=nothing)
    assert {request[2][:8] for request in world.made("put")} == {"wakeq:1:"}


@pytest.mark.parametrize("headers", [{"a": "b"}, asyncio.sleep])
def test_a_publishers_own_headers_must_be_a_plain_function(headers):
    with pytest.raises(TypeError, match="must be a plain function"):
        AsyncPublisher(headers=headers, storage=MemoryStorage(), bus="none")


@pytest.mark.parametrize(
    ("headers", "error", "words"),
    [
        ([("a", "secret")], TypeError, "mapping of text to text, not list"),
        ({1: "secret"}, TypeError, "name must be text, not int"),
        ({"a": b"secret"}, TypeError, "'a' must be text, not bytes"),
        ({"a": None}, TypeError, "'a' must be text, not NoneType"),
        ({"": "secret"}, InvalidItem, "must not be empty"),
        ({"a": "secret\ud800"}, InvalidItem, "'a' holds a lone surrogate"),
        ({"a": "secret" * 1_000_000}, InvalidItem, "'a' takes .* limit of 2,048 bytes"),
        ({"a": "é" * 1024}, InvalidItem, "limit of 2,048 bytes"),
        (dict.fromkeys(map(str, range(10_000)), ""), InvalidItem, "limit of 2,048 bytes"),
        ({"tracestate": "secret" * 101}, InvalidItem, "limit of 600 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@virtual
async def test_bad_headers_are_refused_by_cause_with_nothing_stored(world, headers, error, words):
    with pytest.raises(error, match=words) as refusal:
        await world.publisher.publish(numbers, 1, headers=headers)
    with pytest.raises(error, match=words):
        await world.publisher.publish_many(numbers, [1], headers=headers)
    assert "secret" not in str(refusal.value)
    assert not world.requests


@virtual
async def test_the_limit_holds_for_the_functions_and_the_calls_headers_together(world):
    async with AsyncPublisher(headers=lambda: {"a": "x" * 1500}, **world.settings) as publisher:
        with pytest.raises(InvalidItem, match="Queue 'numbers' refused the headers: header 'b'"):
            await publisher.publish(numbers, 1, headers={"b": "x" * 1500})


@virtual
async def test_members_of_a_text_enum_are_stored_as_their_text(world):
    name = enum.StrEnum("Name", ["tenant"]).tenant
    await world.publisher.publish(numbers, 1, headers={name: name})
    assert await stored_headers(world) == [{"tenant": "tenant"}]


@pytest.mark.parametrize("format", ["json", "base64"])
@virtual
async def test_a_bare_format_refuses_headers_by_name_and_leaves_out_a_trace(world, format):
    bare = Queue("bare", int, format=format)
    with pytest.raises(InvalidItem, match=f"format='{format}'.* headers such as 'tenant'"):
        await world.publisher.publish(bare, 1, headers={"tenant": "a"})
    with pytest.raises(InvalidItem, match="cannot carry headers"):
        await world.publisher.publish_many(bare, [1], headers={"tenant": "a"})
    await world.publisher.publish(bare, 2, headers={"traceparent": "00-a-b-01"})
    assert [(item.body, item.headers) for item in await world.admin.peek(bare)] == [(b"2", {})]


@virtual
async def test_a_redrive_keeps_headers_and_unknown_fields_on_both_sides_of_a_split(world):
    headers, unknown = [{"tenant": "a"}, {"tenant": "b"}], {"priority": b"3"}
    dead = Pack(["a", "b"], 1, [b"1", b"2"], headers, death=Death("no", 2), unknown=unknown)
    await world.store.create(numbers.poison_name)
    await world.store.put(numbers.poison_name, wire.encode(dead))
    assert [letter.headers for letter in await world.admin.dead_letters(numbers)] == headers
    await world.admin.redrive(numbers, ["b"])
    packs = await packs_in(world.store, numbers.poison_name) + await packs_in(
        world.store, numbers.name
    )
    assert [(pack.headers, pack.unknown) for pack in packs] == [([h], unknown) for h in headers]


@virtual
async def test_what_the_admin_gives_can_still_be_hashed_pickled_and_exported(world):
    await world.publisher.publish(numbers, 1, headers={"a": "b"})
    [item] = await world.admin.peek(numbers)
    assert {pickle.loads(pickle.dumps(item))} == {item}
    assert json.dumps(dataclasses.asdict(item)["headers"]) == '{"a": "b"}'


@pytest.mark.parametrize("headers", [NO_HEADERS, check_headers({"a": "b"})])
def test_headers_are_read_only(headers):
    with pytest.raises(TypeError, match="read-only"):
        headers["a"] = "c"
    with pytest.raises(TypeError, match="read-only"):
        headers.update(a="c")


def test_a_new_trace_context_replaces_the_whole_of_an_inherited_one():
    inherited = {"tenant": "a", "traceparent": "old", "tracestate": "old"}
    assert with_trace(inherited, {"traceparent": "new"}) == {"tenant": "a", "traceparent": "new"}
    assert with_trace(inherited, {}) == inherited
