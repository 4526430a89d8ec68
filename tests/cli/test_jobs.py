"""`wakeq job` and `wakeq publish --wait`."""

import contextlib
import os
import pty
import queue
import subprocess

from pubsub import JobStatus, Publisher, Queue
from pubsub.settings import read_settings
from tests.cli.command import WAKEQ, Running, refusal, wakeq, wakeq_json
from triggers import EventBus


def test_publish_waits_for_every_item_and_its_exit_code_tells_of_dead_ones(
    env, write_worker, queue_name
):
    write_worker()
    with Running("run", "worker:app"):
        done = wakeq_json("publish", queue_name, "--wait", stdin="1\n2\n3")
        failed = wakeq("publish", queue_name, "--wait", stdin='1\n"bad"', code=3)
    assert (done["ok"], done["stored"], done["job"]["done"]) == (True, 3, 3)
    assert "1 done and 1 dead of 2" in failed.stdout and "no good" in failed.stdout
    shown = wakeq_json("job", "show", queue_name, failed.stderr.split()[-1])
    assert (shown["state"], shown["dead"]) == ("failed", 1)


def test_a_bad_line_stops_a_load_without_waiting(embedded, queue_name):
    assert "--skip 2" in refusal("publish", queue_name, "--wait", stdin="1\n2\n{oops}\n4")


def test_waiting_gives_the_result_and_it_is_then_too_late_to_cancel(embedded, folder, queue_name):
    (folder / "worker.py").write_text(
        "from wakeq import Listener, Queue\napp = Listener()\n"
        f"app.on(Queue({queue_name!r}, str, result=str))(lambda item: item + '\\x1b[2J')"
    )
    with Publisher() as publisher:
        publisher.submit(Queue(queue_name), "a", id="one")
    with Running("run", "worker:app"):
        assert wakeq_json("job", "wait", queue_name, "one")["result"] == "a\x1b[2J"
    assert r'result:   "a\u001b[2J"' in wakeq("job", "show", queue_name, "one").stdout
    assert wakeq_json("job", "cancel", queue_name, "one", code=6)["state"] == "done"


def test_a_result_that_json_cannot_hold_is_printed_as_text(embedded, folder, queue_name):
    (folder / "worker.py").write_text(
        "from wakeq import Listener, Queue\napp = Listener()\n"
        f"app.on(Queue({queue_name!r}, result=bytes))(lambda item: bytes([255]))"
    )
    with Publisher() as publisher:
        publisher.submit(Queue(queue_name), "a", id="one")
    wakeq("run", "worker:app", "--until-empty")
    shown = wakeq_json("job", "show", queue_name, "one")
    assert "/w==" in shown["text"] and "result" not in shown


def test_a_timeout_a_cancel_and_an_unknown_id_each_have_their_exit_code(embedded, queue_name):
    with Publisher() as publisher:
        publisher.submit(Queue(queue_name), 1, id="one", delay=3600)
    waiting = "job", "wait", queue_name, "one"
    assert wakeq_json(*waiting, "--timeout", 0, code=5)["state"] == "waiting"
    assert "is cancelled" in wakeq("job", "cancel", queue_name, "one").stdout
    assert wakeq_json(*waiting, code=4)["state"] == "cancelled"
    assert "is unknown" in refusal("job", "show", queue_name, "two")


def test_a_terminal_gets_a_progress_bar(embedded, queue_name, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with Publisher() as publisher:
        publisher.submit_many(Queue(queue_name), [1, 2], id="two")
    screen, terminal = pty.openpty()
    with subprocess.Popen([*WAKEQ, "job", "wait", queue_name, "two"], stderr=terminal) as waiting:
        os.close(terminal)
        drawn = b""
        while b"Waiting" not in drawn:
            drawn += os.read(screen, 4096)
        wakeq("job", "cancel", queue_name, "two")
        with contextlib.suppress(OSError):  # That is how a terminal says that it has closed.
            while os.read(screen, 4096):
                pass
    os.close(screen)
    assert b"0%" in drawn and waiting.returncode == 4


def test_a_purge_announces_the_end_of_a_job_that_it_cancels(embedded, queue_name):
    ended, triggers = Queue("ended", JobStatus), queue.SimpleQueue()
    with Publisher() as publisher:
        publisher.submit_many(Queue(queue_name), [1, 2], then=ended)
    with EventBus(read_settings().bus) as bus:
        bus.subscribe(triggers.put)
        wakeq("purge", queue_name, "--yes")
        assert any(triggers.get(timeout=10).queue_name == "ended" for _ in range(5))
