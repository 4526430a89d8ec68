"""Publishers in real programs: threads, event loops, forks, interrupts and exits."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from pubsub import Admin, AsyncAdmin, AsyncPublisher, Publisher, Queue, wire
from pubsub.stores.embedded import MemoryStorage
from tests.pubsub.publishing import packs_in
from tests.support.waiting import wait_until
from triggers import MemoryBus

numbers = Queue("numbers", int)


def waiting(queue, **settings):
    with Admin(**settings) as admin:
        return sorted(int(item.body) for item in admin.peek(queue, 100_000))


def run(program, queue_name):
    preamble = f"from pubsub import *\nqueue = Queue({queue_name!r}, int)\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(program)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90)


@pytest.fixture
def memory():
    return {"storage": MemoryStorage(), "bus": MemoryBus()}


def test_threads_share_one_publisher(env, queue_name):
    queue = Queue(queue_name, int)
    with Publisher() as publisher, ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(lambda n: publisher.publish(queue, n), range(30)))
    assert (len(ids), waiting(queue)) == (30, list(range(30)))


def test_a_source_is_read_on_the_callers_thread(memory):
    database = sqlite3.connect(":memory:")
    with Publisher(**memory) as publisher:
        publisher.publish_many(numbers, (n for (n,) in database.execute("values (1), (2)")))
    database.close()
    assert waiting(numbers, **memory) == [1, 2]


def test_a_blocking_source_that_pauses_has_its_items_stored_meanwhile(tmp_path):
    def rows():
        for n in range(2):
            yield n
            wait_until(lambda n=n: n in waiting(numbers, storage=tmp_path))

    with Publisher(storage=tmp_path) as publisher:
        assert publisher.publish_many(numbers, rows()) == 2


def test_flushes_that_race_a_blocking_source_lose_and_reorder_nothing(memory, monkeypatch):
    monkeypatch.setattr("pubsub.publisher.LINGER", 0)
    keyed = Queue("numbers", int, id=str)
    with Publisher(**memory) as publisher:
        assert publisher.publish_many(keyed, range(50_000)) == 50_000

    async def stored():
        return await packs_in(memory["storage"].connect()[0], "numbers")

    packs = asyncio.run(stored())
    ids = [item_id for pack in packs for item_id in pack.ids]
    assert ids == [body.decode() for pack in packs for body in pack.bodies]
    assert ids == list(map(str, range(50_000)))


def test_an_interrupt_passes_through_and_says_how_far_the_load_got(memory):
    def rows():
        yield from range(2500)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as interrupt, Publisher(**memory) as publisher:
        publisher.publish_many(numbers, rows())
    assert "items are stored in queue 'numbers'" in interrupt.value.__notes__[0]
    assert waiting(numbers, **memory) == list(range(2000))


def test_a_closed_publisher_says_so_and_may_be_closed_again(memory):
    with Publisher(**memory) as publisher:
        publisher.close()
    with pytest.raises(RuntimeError, match="this Publisher is closed"):
        publisher.publish_many(numbers, [1])


def test_an_async_publisher_serves_one_event_loop_after_another(tmp_path):
    publisher = AsyncPublisher(storage=tmp_path)
    for n in range(3):
        asyncio.run(publisher.publish(numbers, n))
    asyncio.run(publisher.close())
    assert waiting(numbers, storage=tmp_path) == [0, 1, 2]


async def test_closing_an_async_publisher_closes_it_on_every_running_loop(memory):
    closed_on, both = set(), asyncio.Event()
    here = asyncio.get_running_loop()

    async def note_closing():
        closed_on.add(asyncio.get_running_loop())
        if here is asyncio.get_running_loop():
            both.set()

    memory["bus"].close = note_closing
    publisher = AsyncPublisher(**memory)

    async def elsewhere():
        async with publisher:
            await publisher.publish(numbers, 2)

    await publisher.publish(numbers, 1)
    await asyncio.to_thread(asyncio.run, elsewhere())
    await asyncio.wait_for(both.wait(), 30)
    assert len(closed_on) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_both_processes_publish_and_exit_cleanly_without_closing(env, queue_name):
    program = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        publisher = Publisher()
        publisher.publish(queue, 1)
        if not os.fork():
            publisher.publish(queue, 2)
            sys.exit()
        assert os.wait()[1] == 0
        publisher.publish(queue, 3)
    """
    done = run(program, queue_name)
    assert (done.returncode, done.stderr) == (0, "")
    assert waiting(Queue(queue_name)) == [1, 2, 3]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_do_not_all_start_on_the_same_shard(tmp_path):
    program = f"""
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        queue = Queue("numbers", int, shards=64)
        publisher = Publisher(storage={str(tmp_path)!r}, bus="none")
        publisher.publish(queue, 0)
        for child in range(1, 7):
            if not os.fork():
                publisher.publish_many(queue, [child] * 1000)  # Few items would stay on shard 0.
                os._exit(0)
            assert os.wait()[1] == 0
    """
    done = run(program, "numbers")
    assert (done.returncode, done.stderr) == (0, "")

    async def shards_used_by_children():
        async with AsyncAdmin(storage=tmp_path) as admin:
            client = admin._connection().queue_client(numbers, only_existing=True)
            pages = [await client.peek(shard, 32) for shard in range(64)]
        return [page for page in pages if any(wire.decode(m).bodies != [b"0"] for m in page)]

    # By chance, all six would choose one shard about once in 30 million runs.
    assert len(asyncio.run(shards_used_by_children())) > 1


@pytest.mark.parametrize("made", ["earlier", "earlier and used", "at exit"])
def test_an_atexit_function_can_publish_though_no_thread_can_start(env, queue_name, made):
    program = f"""
        import atexit, os, threading

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        @atexit.register
        def last_words():
            last = publisher or Publisher()
            last.publish(queue, 1)
            last.publish_many(queue, [2, 3])
            last.publish(Queue(queue.name + "-large", str), os.urandom(100_000).hex())

        publisher = None if {made == "at exit"} else Publisher()
        if {made == "earlier and used"}:
            publisher.notify(queue)
        # This runs first, and makes every version of Python behave as 3.12 does.
        atexit.register(setattr, threading.Thread, "start", refuse)
    """
    done = run(program, queue_name)
    assert (done.returncode, done.stderr) == (0, "")
    assert waiting(Queue(queue_name)) == [1, 2, 3]


def test_an_atexit_function_can_use_an_admin_that_was_made_after_it(env, queue_name):
    program = """
        import atexit
        from pubsub import Admin

        atexit.register(lambda: print(admin.depth(queue).messages))
        admin = Admin()
        admin.depth(queue)
    """
    done = run(program, queue_name)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")
