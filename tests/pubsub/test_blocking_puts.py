"""A blocking publish to the embedded store writes on its caller's own thread, when it can."""

import contextlib
import functools
import shutil
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from listener import Listener
from pubsub import Admin, InvalidItem, Publisher, Queue
from pubsub.stores.sqlite.blocking_puts import BlockingPuts
from pubsub.stores.sqlite.file import DatabaseFile
from triggers import EventBus

jobs = Queue("jobs", int)


@pytest.fixture
def shortcuts(monkeypatch):
    """What each put on a caller's thread gave."""
    results, put = [], BlockingPuts.put

    def noted(*arguments):
        results.append(put(*arguments))
        return results[-1]

    monkeypatch.setattr(BlockingPuts, "put", noted)
    return results


@pytest.fixture
def publisher(tmp_path):
    with Publisher(storage=tmp_path / "store") as publisher:
        publisher.publish(jobs, 0)  # The first call opens the store and creates the queue.
        yield publisher


@pytest.fixture
def admin(tmp_path):
    with Admin(storage=tmp_path / "store") as admin:
        yield admin


@pytest.fixture
def on_signal():
    """Sets the handler that `interrupt` runs."""
    before = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, lambda *details: handler())
    signal.signal(signal.SIGINT, before)


def interrupt():
    if threading.current_thread() is threading.main_thread():
        signal.raise_signal(signal.SIGINT)


def after_statement(monkeypatch, start, action):
    """For connections that are opened from now on."""

    class Connection(sqlite3.Connection):
        def execute(self, statement, *values):
            cursor = super().execute(statement, *values)
            if statement.startswith(start):
                action()
            return cursor

    monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, factory=Connection))


def stored(admin):
    return [int(peeked.body) for peeked in admin.peek(jobs, 32)]


def test_items_are_stored_in_order_with_their_ids_and_headers(publisher, admin, shortcuts):
    ids = [publisher.publish(jobs, n, headers={"n": str(n)}) for n in range(1, 6)]
    assert shortcuts == [True] * 5
    peeked = admin.peek(jobs, 32)[1:]
    assert [(one.id, int(one.body), one.headers["n"]) for one in peeked] == [
        (ids[n - 1], n, str(n)) for n in range(1, 6)
    ]
    assert admin.depth(jobs).messages == 6


def test_an_item_of_the_wrong_type_is_refused_by_the_queues_name(publisher):
    with pytest.raises(InvalidItem, match="Queue 'jobs' refused the item"):
        publisher.publish(jobs, "text")


def test_an_item_outside_a_cover_gets_a_trigger(publisher, tmp_path, shortcuts):
    arrived = threading.Event()
    with EventBus(bus=tmp_path / "store") as bus:
        bus.subscribe(lambda trigger: arrived.set())
        publisher.publish(jobs, 1)
        assert arrived.wait(10)
    assert shortcuts == [True]


def test_a_locked_file_is_waited_for_and_the_item_is_stored_once(
    publisher, admin, tmp_path, shortcuts, monkeypatch
):
    file, put = tmp_path / "store" / "queues.sqlite3", BlockingPuts.put

    def put_while_locked(*arguments):
        with contextlib.closing(sqlite3.connect(file)) as other:
            other.execute("BEGIN IMMEDIATE")
            return put(*arguments)

    monkeypatch.setattr(BlockingPuts, "put", put_while_locked)
    publisher.publish(jobs, 1)
    assert (shortcuts, stored(admin)) == ([False], [0, 1])


def test_an_item_goes_to_the_new_file_after_the_folder_was_deleted(publisher, admin, tmp_path):
    publisher.publish(jobs, 1)
    shutil.rmtree(tmp_path / "store")
    publisher.publish(jobs, 2)
    publisher.publish(jobs, 3)
    assert stored(admin) == [2, 3]


def test_threads_that_publish_at_once_lose_and_repeat_nothing(publisher, tmp_path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: publisher.publish(jobs, n), range(1, 400)))
    seen = []
    app = Listener(storage=tmp_path / "store")
    app.on(jobs)(seen.append)
    app.run(until_empty=True)
    assert sorted(seen) == list(range(400))


def test_a_signal_handler_may_publish_and_close_during_a_put(
    publisher, admin, monkeypatch, on_signal
):
    current = DatabaseFile.current

    def interrupted(file):
        interrupt()
        return current(file)

    @on_signal
    def publish_and_close():
        publisher.publish(jobs, 2)
        publisher.close()

    publisher.notify(jobs, cover=10)
    monkeypatch.setattr(DatabaseFile, "current", interrupted)
    publisher.publish(jobs, 1)
    assert stored(admin) == [0, 2, 1]
    with pytest.raises(RuntimeError, match="closed"):
        publisher.publish(jobs, 3)


def test_a_signal_handler_may_open_the_store_while_a_put_opens_it(
    publisher, admin, tmp_path, monkeypatch, on_signal
):
    def publish():
        with Publisher(storage=tmp_path / "store") as another:
            another.publish(jobs, 2)

    with ThreadPoolExecutor(1) as thread:  # So that a deadlock ends, and fails the test.
        on_signal(lambda: thread.submit(publish).result(10))
        after_statement(monkeypatch, "SELECT application_id", interrupt)
        publisher.publish(jobs, 1)
    assert stored(admin) == [0, 2, 1]


@pytest.mark.parametrize(
    ("statement", "expected"), [("SELECT application_id", [0]), ("INSERT INTO puts", [0, 1])]
)
def test_an_alarms_error_reaches_the_caller_and_the_item_is_not_stored_twice(
    publisher, admin, monkeypatch, on_signal, statement, expected
):
    @on_signal
    def give_up():
        raise TimeoutError("the request took too long")

    after_statement(monkeypatch, statement, interrupt)
    with pytest.raises(TimeoutError, match="the request took too long"):
        publisher.publish(jobs, 1)
    assert stored(admin) == expected


def test_a_slow_put_leaves_the_file_free_for_other_writers(publisher, tmp_path, monkeypatch):
    sleep, pauses = time.sleep, []

    def write_meanwhile(seconds):
        file = tmp_path / "store" / "queues.sqlite3"
        with contextlib.closing(sqlite3.connect(file, timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
        pauses.append(seconds)

    after_statement(monkeypatch, "INSERT INTO puts", lambda: sleep(0.02))
    monkeypatch.setattr(time, "sleep", write_meanwhile)
    publisher.publish(jobs, 1)
    assert pauses


def test_closing_waits_for_the_put_of_another_thread(publisher, admin, monkeypatch):
    began, closing, put = threading.Event(), threading.Event(), BlockingPuts.put

    def put_once_closing(*arguments):
        began.set()
        assert closing.wait(10)
        return put(*arguments)

    monkeypatch.setattr(BlockingPuts, "put", put_once_closing)
    with ThreadPoolExecutor(1) as threads:
        publishing = threads.submit(publisher.publish, jobs, 1)
        assert began.wait(10)
        threading.Timer(0.1, closing.set).start()
        publisher.close()
        assert stored(admin) == [0, 1]
        assert publishing.result()
