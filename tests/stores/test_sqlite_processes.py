"""The folder store among processes: racing, killed, forked, and out of room."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys

import pytest

from pubsub.stores.embedded import FolderStorage
from pubsub.stores.sqlite.database import FILE_NAME

PRELUDE = """
import asyncio, os, signal, sys
from pubsub.errors import StorageFull
from pubsub.stores.embedded import FolderStorage
storage = FolderStorage(sys.argv[1])
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "wakeq"


@pytest.fixture
def start(folder):
    """Runs a program's `async def main(store, blobs)` in a new process."""
    with contextlib.ExitStack() as stack:

        def start(program):
            ending = "async def run(): await main(*storage.connect())\nasyncio.run(run())"
            command = [sys.executable, "-u", "-c", PRELUDE + program + ending, folder]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            return process

        yield start


def output(process):
    words = process.stdout.read().split()
    assert process.wait() == 0
    return words


def texts_left(folder):
    async def drain():
        store, _ = FolderStorage(folder).connect()
        count, texts = await store.count("jobs"), []
        while messages := await store.lease("jobs", 32, 600):
            texts += [message.text for message in messages]
        await store.close()
        assert count == len(texts)
        return texts

    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return asyncio.run(drain())


def test_processes_that_make_the_folder_at_once_share_each_message_out_once(start, folder):
    program = """
async def main(store, blobs):
    print("ready")
    input()
    await store.create("jobs")
    for number in range(25):
        await store.put("jobs", f"{os.getpid()}-{number}")
        for message in await store.lease("jobs", 2, 600):
            await store.delete("jobs", message.id, message.receipt)
            print(message.text)
    await store.close()
"""
    racers = [start(program) for _ in range(4)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    handled = [text for racer in racers for text in output(racer)]
    assert sorted(handled) == sorted(f"{racer.pid}-{n}" for racer in racers for n in range(25))
    assert texts_left(folder) == []


def test_what_a_killed_process_had_put_is_there(start, folder):
    victim = start("""
async def main(store, blobs):
    await store.create("jobs")
    for number in range(10**6):
        await store.put("jobs", str(number))
        print(number)
""")
    acknowledged = [victim.stdout.readline().strip() for _ in range(30)]
    victim.kill()
    acknowledged += victim.stdout.read().split()
    assert set(acknowledged) <= set(texts_left(folder))


def test_a_forked_child_keeps_what_it_puts_after_its_parent_has_closed(start, folder):
    parent = start("""
async def child(to_parent, from_parent):
    store, _ = storage.connect()
    await store.put("jobs", "child-before")
    os.write(to_parent, b".")
    os.read(from_parent, 1)
    await store.put("jobs", "child-after")
    os._exit(0)

async def main(store, blobs):
    await store.create("jobs")
    busy = asyncio.gather(*(store.put("jobs", "parent") for _ in range(500)))
    await asyncio.sleep(0.002)
    (from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
    if not os.fork():
        signal.alarm(20)  # Never outlive a failed test.
        asyncio.run(child(to_parent, from_parent))
    os.close(to_parent)
    await busy
    os.read(from_child, 1)
    await store.put("jobs", "parent")
    await store.close()
    os.write(to_child, b".")
    print(os.wait()[1])
""")
    assert output(parent) == ["0"]
    assert sorted(texts_left(folder)) == ["child-after", "child-before", *["parent"] * 501]


def test_a_full_disk_raises_keeps_what_was_stored_and_can_be_drained(start, folder):
    cramped = start("""
import resource

async def main(store, blobs):
    await store.create("jobs")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
    stored = 0
    try:
        while True:
            await store.put("jobs", "x" * 60_000)
            stored += 1
    except StorageFull:
        (message,) = await store.lease("jobs", 1, 60)
        await store.delete("jobs", message.id, message.receipt)
        print(stored - 1)
    try:
        await blobs.put("jobs/" + "0" * 32, bytes(2_000_000))
    except StorageFull:
        print(len([blob async for blob in blobs.scan("jobs")]))
""")
    stored, blobs = map(int, output(cramped))
    assert texts_left(folder) == ["x" * 60_000] * stored
    assert stored > 5
    assert blobs == 0


def test_a_folder_that_may_not_be_written_is_named(start, folder):
    folder.mkdir(mode=0o500)
    stranger = start("""
from triggers.errors import ConfigurationError

async def main(store, blobs):
    if os.getuid() == 0:  # Root may write anywhere.
        os.setuid(65534)
    try:
        await store.create("jobs")
    except ConfigurationError as error:
        print(error)
""")
    assert f"cannot use {folder} (Permission denied)" in " ".join(output(stranger))
