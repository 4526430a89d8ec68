"""What every blob store must do. WAKEQ_TEST_STORAGE adds a real account to those tested."""

import asyncio
import random
import time
import uuid

import pytest

from pubsub.errors import BlobNotFound


@pytest.fixture
async def blobs(any_storage, queue_name):
    _, store = any_storage.connect()
    yield store
    async for blob in store.scan(queue_name):
        await store.delete(blob.name)
    await store.close()


def name_in(queue):
    return f"{queue}/{uuid.uuid4().hex}"


@pytest.mark.parametrize("size", [0, 100, 5_000_000])
async def test_bytes_come_back_unchanged(blobs, queue_name, size):
    name, data = name_in(queue_name), random.Random(size).randbytes(size)
    await blobs.put(name, data)
    assert await blobs.get(name) == data


async def test_a_put_replaces_a_blob_of_the_same_name(blobs, queue_name):
    name = name_in(queue_name)
    await blobs.put(name, b"the first")
    await blobs.put(name, b"second")
    assert await blobs.get(name) == b"second"
    assert [blob.name async for blob in blobs.scan(queue_name)] == [name]


async def test_a_deleted_blob_is_missing_and_may_be_deleted_again(blobs, queue_name):
    name = name_in(queue_name)
    await blobs.put(name, b"data")
    await blobs.delete(name)
    await blobs.delete(name)
    with pytest.raises(BlobNotFound, match=name):
        await blobs.get(name)


async def test_a_scan_gives_one_queues_blobs_and_their_ages(blobs, queue_name):
    names, stranger = [name_in(queue_name) for _ in range(5)], name_in(f"{queue_name}-more")
    await asyncio.gather(*(blobs.put(name, b"data") for name in [*names, stranger]))
    found = [blob async for blob in blobs.scan(queue_name)]
    await blobs.delete(stranger)
    assert sorted(blob.name for blob in found) == sorted(names)
    assert [blob.created for blob in found] == pytest.approx([time.time()] * 5, abs=60)


async def test_a_provisioned_store_works_for_those_who_may_not_create(
    any_storage, blobs, queue_name
):
    await blobs.create()
    await blobs.create()
    _, limited = any_storage.connect(create=False)
    name = name_in(queue_name)
    await limited.put(name, b"data")
    await limited.close()
    assert await blobs.get(name) == b"data"


async def test_a_name_cannot_reach_outside_the_store(blobs):
    for name in ["../queues.sqlite3", f"../{'0' * 32}", f"/abc/{'0' * 32}", "abc/short", ""]:
        for call in (blobs.get, blobs.delete, lambda name: blobs.put(name, b"")):
            with pytest.raises(ValueError, match="not a valid blob name"):
                await call(name)
