"""`wakeq agent`, as a subprocess with real worker processes."""

import contextlib
import json
import subprocess
import sys
import time

import psutil
import pytest

from pubsub import Admin, Publisher, Queue
from tests.cli.command import refusal
from tests.support.waiting import wait_until
from wakeq.cli.shared import own_command

WORKER = """
import os, pathlib, time
from listener import Listener
from pubsub import Queue

app = Listener()

@app.on(Queue({queue!r}, int), concurrency=1)
def handle(number):
    pathlib.Path(f"worker-{{os.getpid()}}").touch()
    while len(list(pathlib.Path().glob("worker-*"))) < 2:  # One process alone never finishes.
        time.sleep(0.02)
    pathlib.Path(f"done-{{number}}").touch()

def scale(instances):
    with open("asked", "a") as asked:
        print(instances, file=asked)

def two():
    return 2

def one_each(backlog):
    return backlog.ready
"""


@pytest.fixture
def folder(tmp_path, queue_name):
    (tmp_path / "worker.py").write_text(WORKER.format(queue=queue_name))
    return tmp_path


@contextlib.contextmanager
def running_agent(folder, *options, app=("worker:app",)):
    """Gives the process, and a function that gives the agent's own lines of the log."""
    with open(folder / "log", "w") as log:
        command = own_command("agent", *app, *options)
        process = psutil.Popen(command, cwd=folder, stderr=log)

    def own_lines():
        text = (folder / "log").read_text()
        assert process.poll() is None, text
        return [line for line in text.splitlines() if f"[{process.pid}]" in line]

    try:
        wait_until(lambda: any("link is up" in line for line in own_lines()), 60)
        yield process, own_lines
        process.terminate()
        assert process.wait(60) == 0
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()


def test_a_backlog_spreads_over_processes_and_the_agent_goes_back_to_costing_nothing(
    env, folder, queue_name, request, monkeypatch
):
    proxy = request.getfixturevalue("proxy") if env == "azure" else None
    if proxy:
        monkeypatch.setenv("WAKEQ_STORAGE", proxy.connection_string)
    with running_agent(folder, "--max", "2", "--cooldown", "0.5") as (agent, log):
        assert not agent.children()
        with Publisher() as publisher:
            publisher.publish_many(Queue(queue_name, int), range(30))
        wait_until(lambda: len(list(folder.glob("done-*"))) == 30, 60)
        assert len(list(folder.glob("worker-*"))) == 2

        def asleep():
            states = [line for line in log() if f"Queue {queue_name!r} is" in line]
            return states[-1].endswith("asleep") and not agent.children()

        def quiet():
            """For longer than the interval between samples."""
            before = proxy.requests()
            time.sleep(1.5)
            return proxy.requests() == before

        wait_until(asleep, 60)
        if proxy:
            assert quiet() or quiet()  # Falling asleep may prompt one last sample.
        assert asleep()


def test_a_dismissed_worker_finishes_its_item_whatever_its_shutdown_timeout(folder, queue_name):
    worker = WORKER.format(queue=queue_name).replace("Listener()", "Listener(shutdown_timeout=0)")
    (folder / "worker.py").write_text(worker)
    storage = str(folder / "store")
    options = ["--storage", storage, "--cooldown", "0", "--max-hold", "1"]
    with running_agent(folder, *options) as (agent, _):
        with Publisher(storage=storage) as publisher:
            publisher.publish(Queue(queue_name, int), 1)
        wait_until(lambda: "Stopping" in (folder / "log").read_text(), 60)
        (folder / "worker-other").touch()
        wait_until(lambda: (folder / "done-1").exists() and not agent.children(), 60)
    assert "handlers still running" not in (folder / "log").read_text()


def test_a_callback_and_a_policy_of_the_users_take_over(folder, queue_name):
    storage, asked = str(folder / "store"), folder / "asked"
    asked.touch()
    options = ["--storage", storage, "--cooldown", "0", "--max", "5", "--policy", "worker:one_each"]
    options += ["--callback", "worker:scale", "--current", "worker:two"]
    with running_agent(folder, *options) as (agent, _):
        wait_until(lambda: asked.read_text() == "0\n")
        with Publisher(storage=storage) as publisher:
            publisher.publish_many(Queue(queue_name, int), range(9))
        wait_until(lambda: asked.read_text() == "0\n5\n")
        assert not agent.children()


COMMAND = """
import json, pathlib, signal, sys, time

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("arguments").write_text(json.dumps(sys.argv[1:]))
signal.sigwait([signal.SIGTERM])
pathlib.Path("stopping").touch()
while not pathlib.Path("may-end").exists():
    time.sleep(0.02)
pathlib.Path("ended").touch()
"""


def test_named_queues_start_a_command_word_for_word_and_scaling_in_lets_it_finish(folder):
    storage, arguments = str(folder / "store"), folder / "arguments"
    words = ["$HOME; touch x", "--env-file", "missing", "--queue", "", "*"]
    options = ["--storage", storage, "--cooldown", "0", "--max", "1", "--grace", "0"]
    options += ["--queue", "one", "--queue", "two", "--", sys.executable, "-c", COMMAND, *words]
    with running_agent(folder, *options, app=()) as (agent, _):
        assert not agent.children()
        with Publisher(storage=storage) as publisher, Admin(storage=storage) as admin:
            publisher.publish(Queue("two"), 1)
            assert (
                json.loads(wait_until(lambda: arguments.exists() and arguments.read_text()))
                == words
            )
            admin.purge(Queue("two"))
        wait_until((folder / "stopping").exists, 60)
        (folder / "may-end").touch()
        wait_until(lambda: (folder / "ended").exists() and not agent.children())


def test_named_queues_can_scale_a_callback_from_the_current_folder(folder):
    storage, asked = str(folder / "store"), folder / "asked"
    options = ["--storage", storage, "--queue", "one", "--callback", "worker:scale"]
    with running_agent(folder, *options, app=()), Publisher(storage=storage) as publisher:
        publisher.publish(Queue("one"), 1)
        assert wait_until(lambda: asked.exists() and asked.read_text()) == "1\n"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "name one listener"),
        (["--queue", "one"], 2, "a command after --"),
        (["--queue", "one", "--", "celery -A proj worker"], 1, "goes through no shell"),
        (["--queue", "No Name", "--", "true"], 2, "No Name"),
        (["worker:app", "--slots", "2"], 2, "need --queue"),
    ],
)
def test_a_mistake_in_what_to_watch_is_named(arguments, status, cause):
    assert cause in refusal("agent", *arguments, code=status)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--min", "3", "--max", "2"], 2, "minimum must be"),
        (["--kubernetes", "a", "--callback", "worker:scale"], 2, "not both"),
        (["--policy", "worker:one_each", "--threshold", "5"], 2, "--policy replaces"),
        (["--callback", "worker:missing"], 1, "'worker:missing' cannot be loaded"),
        (["--kubernetes", "No/Such/Name"], 1, "names no Deployment"),
        ([], 1, "No storage is named"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(folder, options, status, cause):
    command = own_command("agent", "worker:app", *options)
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert (result.returncode, cause in result.stderr) == (status, True), result.stderr
    assert "Traceback" not in result.stderr
