"""Messages: what is written is read back, and nothing else does harm."""

import base64
import contextlib
import json
import random
import re
import tracemalloc
import zlib
from dataclasses import replace
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pubsub import InvalidItem, Queue, bare, wire
from pubsub.codec import RawJson
from pubsub.dead_letters import letters_in
from pubsub.errors import NewerFormat, Unreadable
from pubsub.headers import MAX_HEADER_BYTES, MAX_TRACE_LENGTH, check_headers
from pubsub.packing import Packer, fit
from pubsub.stores.base import MAX_MESSAGE_BYTES, Message
from pubsub.stores.rules import check_text
from pubsub.wire import Death, Pack

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def read(text):
    return wire.decode(Message("m1", text, "", 1, 5.0))


def zipped(content):
    return "wakeq:1:zlib:" + base64.b64encode(zlib.compress(content)).decode()


def with_fields(body="1", **fields):
    return f"wakeq:1:text:{json.dumps({'ids': ['a'], 'enqueued': 1} | fields)}\n{body}"


def assert_harmless(text):
    """Whatever is accepted must survive all that a listener or an admin then does with it."""
    with contextlib.suppress(Unreadable, NewerFormat):
        pack = read(text)
        assert len(letters_in(Queue("jobs"), pack)) == len(pack)
        dead = replace(pack.piece([0]), attempts=pack.attempts + 1, death=Death("é" * 500, 9))
        in_blob = replace(dead, blob="abc/" + "0" * 32)
        check_text(written := wire.encode(in_blob))
        assert read(written).ids == pack.ids[:1]


header_names = st.sampled_from(["traceparent", "tracestate"]) | st.text(min_size=1, max_size=9)
some_headers = st.dictionaries(header_names, st.text(max_size=20), max_size=3)


@st.composite
def packs(draw):
    ids = draw(st.lists(st.text(min_size=1, max_size=20), min_size=1, max_size=5))
    each = {"min_size": len(ids), "max_size": len(ids)}
    body = st.binary() | st.text().map(str.encode)
    if len(ids) > 1:
        body = body.map(lambda data: data.replace(b"\n", b""))
    return Pack(
        ids,
        draw(st.integers(0, 2**34)) / 4,
        draw(st.lists(body, **each)),
        draw(st.none() | st.lists(some_headers, **each).filter(any)),
        *draw(st.lists(st.integers(0, 2**31), min_size=4, max_size=4)),
        alone=draw(st.booleans()),
        suspects=draw(st.integers(0, 32)),
        death=draw(st.none() | st.builds(Death, st.text(), st.just(7.5))),
    )


@seeded
@given(packs())
def test_any_pack_is_legal_xml_text_and_reads_back_the_same(pack):
    check_text(text := wire.encode(pack))
    assert (text.strip(), "\r" in text) == (text, False)
    assert read(text) == pack


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(st.lists(json_values, min_size=1, max_size=4), st.sampled_from(["wakeq", "json", "base64"]))
def test_any_json_makes_the_whole_trip_in_any_format(items, format):
    queue = Queue("trip", format=format)
    try:
        bodies = list(map(queue.codec.encode, items))
    except InvalidItem:
        assert format != "wakeq" and "Infinity" in json.dumps(items)
        return
    texts = [encoded.text for encoded in fit(Pack(["id"] * len(items), 1, bodies), format)]
    for text in texts:
        check_text(text)
    assert [queue.codec.decode(body) for text in texts for body in read(text).bodies] == items


def packed(items, **options):
    packer = Packer(Queue("packs", **options), packed=True, delay=0, clock=lambda: 1)
    return [encoded for item in items for encoded in packer.add(item)] + packer.flush()


@pytest.mark.parametrize("sizes", [[1], [100], [20_000], [10, 10, 10, 44_000, 10, 70_000, 600_000]])
def test_a_stream_is_packed_in_order_within_every_limit(sizes):
    chance = random.Random(0)
    items = [chance.randbytes(n).hex() for n in sizes * min(2100, 1 + 400_000 // sum(sizes))]
    messages = packed(items)
    assert [json.loads(body) for encoded in messages for body in encoded.pack.bodies] == items
    assert len({id for encoded in messages for id in encoded.pack.ids}) == len(items)
    for pack, text in messages:
        if text is None:
            assert len(pack) == 1 and len(pack.bodies[0]) > 60_000
        else:
            assert len(text) <= MAX_MESSAGE_BYTES - wire.ROOM_FOR_NOTES
            assert read(text) == pack


def test_messages_come_out_nearly_full():
    chance = random.Random(0)
    messages = packed(chance.randbytes(100).hex() for _ in range(10_000))
    assert sum(len(encoded.text) for encoded in messages) / len(messages) > 0.8 * MAX_MESSAGE_BYTES


def test_a_pack_is_capped_by_items_and_by_unpacked_size():
    assert [len(encoded.pack) for encoded in packed([0] * 2500)] == [1000, 1000, 500]
    sizes = [sum(map(len, encoded.pack.bodies)) for encoded in packed(["x" * 100_000] * 30)]
    assert wire.MAX_UNPACKED_BYTES / 2 < max(sizes) <= wire.MAX_UNPACKED_BYTES


def test_long_ids_that_do_not_compress_still_fit():
    chance = random.Random(0)
    messages = packed(range(1000), id=lambda item: chance.randbytes(128).hex())
    assert sum(len(read(encoded.text)) for encoded in messages) == 1000
    assert max(len(encoded.text) for encoded in messages) <= MAX_MESSAGE_BYTES


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1}',
        '\ufeff{"a": 1}',
        '\r\n{\n  "a": 1\n}\n',
        "eyJhIjogMX0=",
        "eyJh\r\nIjogMX0=\n",
        "77u/eyJhIjogMX0=",
    ],
)
def test_bare_json_is_read_as_text_or_base64(text):
    pack = read(text)
    assert (pack.ids, pack.enqueued, json.loads(*pack.bodies)) == (["m1"], 5.0, {"a": 1})


def test_bare_json_may_hold_any_number_that_a_publisher_writes():
    queue = Queue("bare", int, format="json")
    text = bare.encode(queue.codec.encode(10**400), "json")
    assert queue.codec.decode(*read(text).bodies) == 10**400


def test_a_newer_format_is_told_from_damage_and_new_fields_do_no_harm():
    with pytest.raises(NewerFormat, match="format 3 needs a later wakeq"):
        read("wakeq:3:anything")
    assert read(with_fields(priority=3)).bodies == [b"1"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hello",
        "aGVsbG8=",
        "\ud800",
        "[" * 60_000,
        "wakeq:0:text:{}",
        "wakeq:1:",
        "wakeq:1:zstd:AAAA",
        "wakeq:1:text:[]",
        "wakeq:1:text:\ud800",
        "wakeq:1:zlib:é",
        "wakeq:1:zlib:AAAA",
        zipped(b'{"ids":["a"],"enqueued":1}\n' + b"1234567890" * 9)[:-8],
        with_fields(ids=[]),
        with_fields(ids=[""]),
        with_fields(ids=["x" * 257]),
        with_fields(ids=["\ud800"]),
        with_fields(ids=["a", "b"]),
        with_fields("\n" * 1000, ids=["a"] * 1001),
        with_fields(traces=["a", "b"]),
        with_fields(enqueued=1e18),
        with_fields(enqueued=-1),
        with_fields(enqueued=float("nan")),
        with_fields(attempts=-1),
        with_fields(death={"reason": "", "at": float("inf")}),
        with_fields(blob="../../etc/passwd"),
        with_fields(blob="abc/" + "0" * 32 + "\n"),
        with_fields(blob="abc/" + "0" * 32, ids=["a", "b"]),
    ],
    ids=lambda text: ascii(text[-40:]),
)
def test_damage_is_unreadable_and_nothing_worse(text):
    with pytest.raises(Unreadable):
        read(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"attempts": 2**53 - 1},
        {"attempts": 10**30, "crashes": 2**64, "reads": 2**64, "delay": 10**400},
        {"traces": [random.Random(0).randbytes(90_000).hex()]},
        {"enqueued": 2**35 - 1e-5},
        {"bodies": ["smuggled"]},
        {"big": random.Random(0).randbytes(90_000).hex(), "number": 10**400, "odd": float("nan")},
        {f"field{n}": n for n in range(20_000)},
    ],
    ids=lambda fields: ",".join(fields)[:40],
)
def test_extreme_fields_can_still_be_written_back(fields):
    text = with_fields(**fields)
    assert read(text).bodies == [b"1"]
    assert_harmless(text)


def test_a_decompression_bomb_is_refused_in_bounded_memory():
    bomb = zipped(b'{"ids":["a"],"enqueued":1}\n' + bytes(40_000_000))
    assert len(bomb) <= MAX_MESSAGE_BYTES
    tracemalloc.start()
    try:
        with pytest.raises(Unreadable, match="unpacks to more than"):
            read(bomb)
        assert tracemalloc.get_traced_memory()[1] < 5 * wire.MAX_UNPACKED_BYTES
    finally:
        tracemalloc.stop()


_ODD_VALUES = [None, True, "", "1", "nan", "\ud800", "\uffff", [], [None], ["a"], [[]], {}, -0.0]
_ODD_VALUES += [1.5, 1e308, 2**35, 2**63, 10**400, float("nan"), {"reason": "\0", "at": 2**34}]


def mangled(chance):
    names = chance.sample([*Pack.__slots__, "traces", "header_indexes"], chance.randint(0, 2))
    text = with_fields(**{name: chance.choice(_ODD_VALUES) for name in names})
    if chance.random() < 0.3:
        text = zipped(text.removeprefix("wakeq:1:text:").encode())
    text = text.replace("wakeq:1:", chance.choice(["wakeq:1:", "wakeq:2:"]))
    for _ in range(chance.choice([0, 0, 1, 3])):
        cut = chance.randrange(len(text) + 1)
        patch = chance.choice(["", *'\n"\\{[,:=9e-\0\ud800é', text[cut // 2 : cut]])
        text = text[:cut] + patch + text[cut + chance.randint(0, 3) :]
    return text


def test_mangled_messages_do_no_harm():
    chance = random.Random(0)
    for _ in range(3000):
        assert_harmless(mangled(chance))


def in_format_2(body="1", **fields):
    return with_fields(body, **fields).replace("wakeq:1:", "wakeq:2:")


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": {"a": "b"}},
        {"headers": [{"a": 1}]},
        {"headers": [{"": "b"}]},
        {"headers": [{"a": "x" * MAX_HEADER_BYTES}]},
        {"headers": [{"a": "b"}, {"a": "c"}]},
        {"headers": [{"a": "b"}], "header_indexes": [1]},
        {"headers": [{"a": "b"}], "header_indexes": [-1]},
        {"headers": [{"a": "b"}], "header_indexes": [0, 0]},
        {"header_indexes": [0]},
    ],
    ids=lambda fields: str(fields)[:60],
)
def test_damaged_headers_are_unreadable(fields):
    with pytest.raises(Unreadable):
        read(in_format_2(**fields))


def test_a_trace_context_alone_is_written_as_format_1_wrote_it():
    headers = [{"traceparent": "00-a-b-01", "tracestate": "k=v, l=w"}, {}, {"traceparent": "p"}]
    pack = Pack(["a", "b", "c"], 1.5, [b"1", b"2", b"3"], headers, delay=2, attempts=1)
    assert wire.encode(pack) == (
        'wakeq:1:text:{"ids":["a","b","c"],"traces":["00-a-b-01 k=v, l=w",null,"p"],'
        '"delay":2,"attempts":1,"enqueued":1.5}\n1\n2\n3'
    )


def test_only_a_piece_with_headers_is_kept_from_a_listener_that_reads_only_format_1():
    def first_release_leaves_it_alone(text):
        return int(re.match(r"wakeq:([0-9]{1,9}):", text)[1]) > 1

    pack = Pack(["a", "b"], 1, [b"1", b"2"], [{"tenant": "t"}, {}])
    texts = map(wire.encode, [pack, *pack.pieces([0, 1], 1)])
    assert list(map(first_release_leaves_it_alone, texts)) == [True, True, False]


@pytest.mark.parametrize("share_one_object", [True, False])
def test_equal_headers_are_stored_once_and_read_as_one_object(share_one_object):
    headers = {"token": random.Random(0).randbytes(1000).hex()}
    each = [headers if share_one_object else dict(headers) for _ in range(1000)]
    text = wire.encode(Pack(list(map(str, range(1000))), 1, [b"1"] * 1000, each))
    content = zlib.decompress(base64.b64decode(text.removeprefix("wakeq:2:zlib:")))
    assert content.count(headers["token"].encode()) == 1
    assert read(text).headers == each
    assert len(set(map(id, read(text).headers))) == 1


def test_items_that_each_have_large_headers_are_divided_until_they_fit():
    chance = random.Random(0)
    each = [{"token": chance.randbytes(1000).hex()} for _ in range(1000)]
    messages = fit(Pack(list(map(str, range(1000))), 1, [b"1"] * 1000, each))
    assert [headers for encoded in messages for headers in read(encoded.text).headers] == each


@pytest.mark.parametrize("characters", [range(1, 32), range(0x10000, 0x110000)], ids=str)
def test_an_item_with_every_field_at_its_largest_fits_as_a_blob_reference(characters):
    chance = random.Random(0)

    def noise(length):
        return "".join(map(chr, chance.choices(characters, k=length)))

    width = len(noise(1).encode())
    headers = {"h": noise((MAX_HEADER_BYTES - 1) // width), "tracestate": noise(MAX_TRACE_LENGTH)}
    counters = dict.fromkeys(["delay", "attempts", "crashes", "reads", "suspects"], 2**31)
    pack = Pack(
        [noise(wire.MAX_ID_LENGTH)],
        2**34 + 0.25,
        headers=[check_headers(headers)],
        alone=True,
        blob="q" * 63 + "/" + "0" * 32,
        blob_bytes=2**31,
        death=Death(noise(100_000), 2**34),
        unknown={"x": b'"%s"' % base64.b64encode(chance.randbytes(3060))},
        **counters,
    )
    assert read(wire.encode_if_it_fits(pack)) == pack


@pytest.mark.parametrize("message", [with_fields, in_format_2])
def test_a_piece_keeps_unknown_fields_and_forgets_how_its_message_was_started(message):
    fields = {"priority": {"level": [3, None]}, "alone": True, "suspects": 4, "reads": 2}
    pack = read(message("1\n2", ids=["a", "b"], **fields))
    assert (pack.alone, pack.suspects) == (True, 4)
    assert wire.encode(replace(pack.piece([1]), attempts=1)) == (
        'wakeq:1:text:{"ids":["b"],"attempts":1,"enqueued":1.0,"priority":{"level":[3,null]}}\n2'
    )


def test_an_unknown_field_past_the_limit_is_dropped_and_the_others_are_kept():
    pack = read(with_fields(first=1, large="x" * wire.MAX_UNKNOWN_BYTES, last=2))
    assert pack.unknown == {"first": b"1", "last": b"2"}


def test_a_piece_keeps_its_blames_and_whether_it_was_typed():
    piece = read(with_fields("1\n2", ids=["a", "b"], typed=True, blames=2)).piece([1])
    again = read(wire.encode(piece))
    assert (again.typed, again.blames) == (True, 2)


def test_only_a_real_item_type_marks_a_pack_as_typed():
    packs = [packed([1], item_type=item_type)[0].pack for item_type in (int, Any, object)]
    assert [pack.typed for pack in packs] == [True, False, False]
    assert not Queue("raw", RawJson).is_typed


@pytest.mark.parametrize("name", ["jobs", "j" * 63])
def test_a_blob_is_shared_only_by_a_queue_and_its_dead_letters(name):
    message = Message("m1", with_fields(blob=f"{name}/{'0' * 32}"), "", 1, 0)
    for queue in (Queue(name), Queue(Queue(name).poison_name)):
        assert wire.decode(message, queue).blob
    for other in ("job", "jobs-2", "other-poison"):
        with pytest.raises(Unreadable, match="belongs to another queue"):
            wire.decode(message, Queue(other))
