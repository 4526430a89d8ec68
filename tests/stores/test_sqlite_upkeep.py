"""The folder store over time: a clock set back, free space, and files of earlier releases."""

import asyncio
import contextlib
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from pubsub.stores.base import Write
from pubsub.stores.embedded import FolderStorage
from pubsub.stores.sqlite.database import FILE_NAME
from triggers.errors import ConfigurationError

SAMPLES = Path(__file__).parents[1] / "stored_formats"


@pytest.fixture
def released_folder(tmp_path):
    return shutil.copytree(SAMPLES / "v1/folder", tmp_path / "wakeq")


async def test_delays_and_leases_are_on_time_after_the_clock_is_set_back(tmp_path):
    offset = 0
    asyncio.get_running_loop().wall_time = lambda: time.time() + offset
    first, second = (FolderStorage(tmp_path).connect()[0] for _ in range(2))
    await first.create("jobs")
    await first.put("jobs", "delayed", 50)
    await first.put_leased("jobs", "leased", 50)
    await first.put("jobs", "later", 600)
    offset = -3600
    assert await second.peek("jobs", 32) == await first.peek("jobs", 32) == []
    offset += 50
    assert [message.text for message in await second.peek("jobs", 32)] == ["delayed", "leased"]
    await first.close()
    await second.close()


@pytest.mark.parametrize("how", ["purge", "drain"])
async def test_a_file_that_empties_gives_its_space_back(released_folder, how):
    def size():
        return sum(path.stat().st_size for path in released_folder.glob(f"{FILE_NAME}*"))

    store, _ = FolderStorage(released_folder).connect()
    kept = await store.peek("charges", 32)
    await store.create("jobs")
    await asyncio.gather(*(store.put("jobs", "x" * 60_000) for _ in range(700)))
    assert size() > 40e6
    if how == "purge":
        await store.clear("jobs")
    while messages := await store.lease("jobs", 32, 600):
        await asyncio.gather(*(store.delete("jobs", each.id, each.receipt) for each in messages))
    assert size() < 10e6
    assert await store.peek("charges", 32) == kept != []
    await store.close()


async def test_records_are_added_while_an_earlier_release_uses_the_file(released_folder):
    def open_as_released():
        connection = sqlite3.connect(released_folder / FILE_NAME, isolation_level=None)
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
        return contextlib.closing(connection)

    def put_as_released(connection):
        message_id = connection.execute(
            """INSERT INTO messages (queue, inserted, hidden_until)
            SELECT id, 0, 0 FROM queues WHERE name = 'charges'"""
        ).lastrowid
        connection.execute("INSERT INTO texts VALUES (?, 'old')", (message_id,))
        connection.execute("UPDATE queues SET depth = depth + 1 WHERE name = 'charges'")

    storage = FolderStorage(released_folder)
    with open_as_released() as released:
        put_as_released(released)
        with pytest.raises(ConfigurationError, match=r"wakeq provision.*WAKEQ_RECORDS=none"):
            await storage.connect_records(create=False).get("p", "k")
        await (records := storage.connect_records()).commit("p", [Write("k", b"data")])
        put_as_released(released)
    with open_as_released() as reopened:
        put_as_released(reopened)
    texts = [message.text for message in await storage.connect()[0].peek("charges", 32)]
    assert (texts.count("old"), (await records.get("p", "k")).data) == (3, b"data")
    await records.close()


async def test_a_stored_folder_with_records_opens_whole(tmp_path):
    storage = FolderStorage(shutil.copytree(SAMPLES / "records/folder", tmp_path / "wakeq"))
    records = storage.connect_records(create=False)
    rows = await records.scan("sample")
    assert [row[:2] for row in rows] == [("binary", bytes(range(256))), ("empty", b"")]
    assert await records.commit("sample", [Write("empty", None, rows[1].version)]) == [""]
    assert [message.text for message in await storage.connect()[0].peek("jobs", 32)] == ["text"]
    await records.close()
