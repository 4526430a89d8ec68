"""What every record store must do. WAKEQ_TEST_STORAGE adds a real account to those tested."""

import asyncio
import contextlib
import copy
import random
import time

import pytest

from pubsub.errors import Conflict
from pubsub.stores.base import (
    ABSENT,
    FORBIDDEN_IN_KEYS,
    MAX_COMMIT_BYTES,
    MAX_KEY_LENGTH,
    MAX_ROW_BYTES,
    MAX_WRITES_PER_COMMIT,
    Row,
    Write,
)


@pytest.fixture
async def store(any_storage):
    records = any_storage.connect_records()
    yield records
    await records.close()


@pytest.fixture
def part(queue_name):
    return queue_name


@pytest.fixture(params=["alone", "with others"])
def others(request):
    """Azure takes one write and several by different requests."""
    return [] if request.param == "alone" else [Write("other", b"other")]


async def keys(store, part, **options):
    return [row.key for row in await store.scan(part, **options)]


async def test_a_row_is_inserted_replaced_and_deleted_under_new_versions(store, part, others):
    assert await store.get(part, "k") is None
    versions = []
    for _ in range(2):
        version = ABSENT
        for data in (b"x" * 70_000, b"\x00\xff", b""):
            *_, version = await store.commit(part, [*others, Write("k", data, version)])
            assert await store.get(part, "k") == Row("k", data, version)
            versions.append(version)
        assert (await store.commit(part, [*others, Write("k", None, version)]))[-1] == ""
        assert await store.get(part, "k") is None
    assert len(set(versions)) == 6


async def test_a_write_with_no_condition_replaces_the_whole_row(store, part, others):
    for data in (b"x" * 70_000, b"short"):
        await store.commit(part, [*others, Write("k", data)])
        assert (await store.get(part, "k")).data == data


async def test_a_conflict_names_its_row_and_writes_nothing(store, part, others):
    (stale,) = await store.commit(part, [Write("k", b"old")])
    await store.commit(part, [Write("k", b"new")])
    before = await store.scan(part)
    for write in [
        Write("k", b"x", ABSENT),
        *[Write(key, data, stale) for key in ("k", "missing") for data in (b"x", None)],
    ]:
        with pytest.raises(Conflict) as caught:
            await store.commit(part, [*others, write])
        assert caught.value.key == write.key
        assert await store.scan(part) == before


async def test_deleting_missing_rows_with_no_condition_is_no_error(store, part):
    assert await store.commit(part, []) == []
    assert await store.commit(part, [Write("a", None)]) == [""]
    await store.commit(part, [Write("c", b"c")])
    *deleted, version = await store.commit(
        part, [*[Write(key, None) for key in "abcd"], Write("e", b"e")]
    )
    assert (deleted, await store.scan(part)) == ([""] * 4, [Row("e", b"e", version)])
    with pytest.raises(Conflict) as caught:
        await store.commit(part, [Write("a", None), Write("e", b"x", ABSENT)])
    assert caught.value.key == "e"


async def test_a_scan_gives_a_range_of_one_partition_in_order(store, part):
    versions = await store.commit(part, [Write(key, key.encode()) for key in "dbca"])
    await store.commit(f"{part}x", [Write("b", b"")])
    assert await store.scan(part, start="d") == [Row("d", b"d", versions[0])]
    assert await store.scan(part, limit=1, with_data=False) == [Row("a", b"", versions[3])]
    assert await keys(store, part) == list("abcd")
    assert await keys(store, part, start="b", end="d") == list("bc")
    assert await keys(store, part, start="aa", limit=2) == list("bc")
    assert await keys(store, part, end="") == await keys(store, part, start="c", end="b") == []


async def test_a_scan_goes_past_a_page(store, part):
    names = [f"{number:04}" for number in range(1010)]
    for first in range(0, len(names), MAX_WRITES_PER_COMMIT):
        await store.commit(part, [Write(key, b"") for key in names[first:][:MAX_WRITES_PER_COMMIT]])
    assert await keys(store, part) == names
    assert await keys(store, part, limit=1005, with_data=False) == names[:1005]


async def test_every_legal_character_is_only_text(store, part):
    legal = [chr(code) for code in range(32, 127) if chr(code) not in FORBIDDEN_IN_KEYS]
    odd = ["a' or RowKey ne 'b", "%41", "a''b", "a')", "@end", "a b+c&d=e,f"]
    names = sorted([f"k{character}k" for character in legal] + odd)
    await store.commit(part, [Write(key, b"1") for key in names])
    assert await keys(store, part) == names
    for key in odd:
        row = await store.get(part, key)
        assert await store.scan(part, start=key, end=f"{key} ") == [row]
        await store.commit(part + key, [Write(key, b"2")])
        assert await keys(store, part + key) == [key]
        await store.commit(part, [Write(key, None, row.version)])
    await store.commit(part, [Write(key, None) for key in names])
    assert await keys(store, part) == []


async def test_the_largest_row_and_the_largest_commit_fit(store, part):
    data = random.Random(0).randbytes(MAX_ROW_BYTES)
    await store.commit(part, [Write("k", data)])
    assert (await store.get(part, "k")).data == data
    part, share = part.ljust(MAX_KEY_LENGTH, "|"), data[: MAX_COMMIT_BYTES // MAX_WRITES_PER_COMMIT]
    writes = [
        Write(f"{n:03}".ljust(MAX_KEY_LENGTH, "|"), share) for n in range(MAX_WRITES_PER_COMMIT)
    ]
    await store.commit(part, writes)
    assert [row[:2] for row in await store.scan(part)] == [write[:2] for write in writes]


async def test_what_breaks_a_limit_is_refused(store, part):
    bad_keys = ["", "k" * (MAX_KEY_LENGTH + 1), "é", "a\n", "\x7f", *FORBIDDEN_IN_KEYS]
    for writes in [
        *[[Write(key, b"")] for key in bad_keys],
        [Write(str(number), b"") for number in range(MAX_WRITES_PER_COMMIT + 1)],
        [Write("k", b""), Write("k", None)],
        [Write("k", bytes(MAX_ROW_BYTES + 1))],
        [Write(key, bytes(MAX_COMMIT_BYTES // 4 + 1)) for key in "abcd"],
        [Write("k", None, ABSENT)],
        [Write("k", b"", "")],
    ]:
        with pytest.raises(ValueError):
            await store.commit(part, writes)
    for key in bad_keys:
        with pytest.raises(ValueError, match="not a valid record key"):
            await store.get(key, "k")
    for options in [{"limit": 0}, {"start": "é"}, {"end": "\uffff"}]:
        with pytest.raises(ValueError):
            await store.scan(part, **options)
    assert await store.scan(part) == []


async def test_racing_writers_lose_no_update(any_storage, store, part, others):
    async def add_five():
        racer, added = copy.copy(any_storage).connect_records(), 0
        while added < 5:
            row = await racer.get(part, "k") or Row("k", b"", ABSENT)
            with contextlib.suppress(Conflict):
                await racer.commit(part, [Write("k", row.data + b".", row.version), *others])
                added += 1
        await racer.close()

    await asyncio.gather(*(add_five() for _ in range(4)))
    assert (await store.get(part, "k")).data == b"." * 20


async def test_creating_the_table_again_keeps_its_rows_and_tells_the_time(store, part):
    await store.commit(part, [Write("k", b"")])
    await store.create()
    assert await keys(store, part) == ["k"]
    assert store.now() == pytest.approx(time.time(), abs=60)
