"""The embedded stores' own behaviour inside one process."""

import asyncio
import contextlib
import shutil
import sqlite3
import stat
import threading

import pytest

from pubsub.errors import BlobNotFound, LeaseLost, QueueNotFound
from pubsub.stores.base import Write
from pubsub.stores.embedded import FolderStorage, MemoryStorage
from pubsub.stores.sqlite import database, file
from pubsub.stores.sqlite.queues import SqliteQueues
from tests.support.waiting import until
from triggers.errors import ConfigurationError, Throttled

BLOB = f"jobs/{'0' * 32}"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "wakeq"


@pytest.fixture(params=["memory", "folder"])
def storage(request, folder):
    return MemoryStorage() if request.param == "memory" else FolderStorage(folder)


@contextlib.asynccontextmanager
async def jobs_in(storage):
    store, _ = storage.connect()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        await store.create("jobs")
        yield store


@pytest.fixture
async def store(folder):
    async with jobs_in(FolderStorage(folder)) as opened:
        yield opened


def raw(folder):
    return contextlib.closing(sqlite3.connect(folder / database.FILE_NAME, isolation_level=None))


@pytest.fixture
def statements(monkeypatch):
    """Every statement that connections opened from now on run."""
    seen, connect = [], sqlite3.connect

    def traced(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(seen.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    return seen


async def test_the_oldest_visible_message_comes_first_by_the_loops_clock(storage):
    now = 1000.0
    asyncio.get_running_loop().wall_time = lambda: now
    async with jobs_in(storage) as store:
        for text, delay in [("delayed", 20), ("leased", 0), ("waiting", 0)]:
            await store.put("jobs", text, delay)
        await store.lease("jobs", 1, 10)
        now = 1009.999
        assert [message.text for message in await store.peek("jobs", 32)] == ["waiting"]
        now = 1020.0
        messages = await store.lease("jobs", 32, 10)
    assert [message.text for message in messages] == ["delayed", "leased", "waiting"]
    assert {message.inserted for message in messages} == {1000.0}


async def test_a_clock_set_back_hides_no_waiting_message(storage):
    now = 1000.0
    asyncio.get_running_loop().wall_time = lambda: now
    async with jobs_in(storage) as store:
        await store.put("jobs", "text")
        now = 1.0
        assert len(await store.lease("jobs", 1, 10)) == 1


async def test_a_receipt_fits_only_its_own_message_and_queue(storage):
    async with jobs_in(storage) as store:
        await store.create("other")
        await asyncio.gather(store.put("jobs", "one"), store.put("jobs", "two"))
        one, two = await store.lease("jobs", 2, 60)
        for queue, receipt in [("jobs", two.receipt), ("jobs", ""), ("other", one.receipt)]:
            with pytest.raises(LeaseLost):
                await store.delete(queue, one.id, receipt)


async def test_blobs_need_provisioning_when_nothing_may_be_created(storage):
    _, blobs = storage.connect(create=False)
    with pytest.raises(ConfigurationError, match="wakeq provision"):
        await blobs.put(BLOB, b"data")
    with pytest.raises(BlobNotFound):
        await blobs.get(BLOB)
    assert [blob async for blob in blobs.scan("jobs")] == []


def test_memory_is_repeatable_threadless_and_outlives_its_event_loops():
    async def put_and_lease(storage):
        threads = set(threading.enumerate())
        async with jobs_in(storage) as store:
            await store.put("jobs", "text")
            (message,) = await store.lease("jobs", 1, 60)
            assert set(threading.enumerate()) <= threads
            return message.id, message.receipt, await store.count("jobs")

    first, second = (
        [asyncio.run(put_and_lease(storage)) for _ in range(2)]
        for storage in (MemoryStorage(), MemoryStorage())
    )
    assert first == second
    assert [count for *_, count in first] == [1, 2]


async def test_the_work_of_a_lease_does_not_grow_with_depth():
    loop = asyncio.get_running_loop()

    async def steps(depth):
        taken, memory = [], database.MemoryDatabase()
        store = SqliteQueues(memory)
        await store.create("jobs")
        loop.wall_time = lambda: 0
        for delay in [1000] * depth + [1] * depth + [0] * depth:
            await store.put("jobs", "text", delay)
        loop.wall_time = lambda: 2
        connection = await memory.run(file.Access.READ, lambda tx: tx.connection)
        connection.set_progress_handler(lambda: taken.append(1), 10)
        for message in await store.lease("jobs", 32, 60):
            await store.delete("jobs", message.id, message.receipt)
        assert await store.count("jobs") == 3 * depth - 32
        return len(taken)

    assert await steps(3000) == await steps(300) > 0


async def test_concurrent_calls_share_a_commit_and_fail_alone(statements, store):
    statements.clear()
    puts = [store.put("jobs", "text") for _ in range(50)]
    error, *ids = await asyncio.gather(store.put("none", "text"), *puts, return_exceptions=True)
    assert statements.count("COMMIT") == 1
    assert isinstance(error, QueueNotFound)
    assert len(set(ids)) == await store.count("jobs") == 50


async def test_records_and_messages_share_a_commit(statements, folder):
    async with jobs_in(storage := FolderStorage(folder)) as store:
        await (records := storage.connect_records()).create()
        statements.clear()
        await asyncio.gather(store.put("jobs", "text"), records.commit("p", [Write("k", b"")]))
        assert statements.count("COMMIT") == 1


async def test_whatever_stores_a_text_is_synced(statements, store):
    def synced():
        return [line for line in statements if "synchronous" in line][-1].endswith("FULL")

    await store.lease("jobs", 1, 60)
    await asyncio.gather(store.put("jobs", "text"), store.count("jobs"))
    assert synced()
    (message,) = await store.lease("jobs", 1, 60)
    assert not synced()
    await store.update("jobs", message.id, message.receipt, 0, "new")
    assert synced()


async def test_the_loop_runs_on_while_another_writer_holds_the_lock(statements, store, folder):
    with raw(folder) as other:
        other.execute("BEGIN IMMEDIATE")
        statements.clear()
        put = asyncio.create_task(store.put("jobs", "text"))
        await until(lambda: statements.count("BEGIN IMMEDIATE") > 1)
        abandoned = asyncio.create_task(store.put("jobs", "abandoned"))
        await asyncio.sleep(0)
        abandoned.cancel()
        assert not put.done()
    await put
    assert [message.text for message in await store.peek("jobs", 32)] == ["text"]


async def test_a_lock_that_is_never_released_is_reported(store, folder, monkeypatch):
    monkeypatch.setattr(file, "LOCK_TIMEOUT", 0.05)
    with raw(folder) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(Throttled, match="locked"):
            await store.put("jobs", "text")
        assert await store.count("jobs") == 0


async def test_an_idle_store_has_no_thread(folder):
    before = set(threading.enumerate())
    async with jobs_in(FolderStorage(folder)) as store:
        await FolderStorage(folder).connect()[1].put(BLOB, b"data")
        await until(lambda: set(threading.enumerate()) <= before)
        assert await store.count("jobs") == 0


async def test_files_and_folders_are_private(store, folder):
    await FolderStorage(folder).connect()[1].put(BLOB, b"data")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.parent.rglob("*")}
    assert {"wakeq", "queues.sqlite3-wal", "0" * 32} <= modes.keys()
    assert set(modes.values()) == {0o600, 0o700}


async def test_nothing_is_stored_in_a_folder_that_was_deleted(store, folder):
    shutil.rmtree(folder)
    async with jobs_in(FolderStorage(folder)) as newcomer:
        await store.put("jobs", "text")
        assert await newcomer.count("jobs") == 1


async def test_a_newer_schema_is_refused(store, folder):
    with raw(folder) as other:
        other.execute("PRAGMA user_version = 2")
    with pytest.raises(ConfigurationError, match="Upgrade wakeq"):
        await FolderStorage(folder).connect()[0].count("jobs")


@pytest.mark.parametrize("kind", ["text", "database"])
async def test_another_programs_file_is_refused_and_left_alone(tmp_path, kind):
    path = tmp_path / database.FILE_NAME
    if kind == "text":
        path.write_text("notes\n" * 100)
    else:
        with raw(tmp_path) as other:
            other.execute("CREATE TABLE recipes (name)")
    before = path.read_bytes()
    with pytest.raises(ConfigurationError, match="not a wakeq database"):
        await FolderStorage(tmp_path).connect()[0].create("jobs")
    assert path.read_bytes() == before


@pytest.mark.parametrize("inside", ["", "below"])
async def test_a_folder_that_cannot_be_made_is_named(tmp_path, inside):
    (tmp_path / "file").touch()
    store, blobs = FolderStorage(tmp_path / "file" / inside).connect()
    for call in (lambda: store.create("jobs"), lambda: blobs.put(BLOB, b"data")):
        with pytest.raises(ConfigurationError, match=f"cannot use {tmp_path}.*WAKEQ_STORAGE"):
            await call()
