"""`wakeq agent`, as a subprocess with real worker processes."""

import contextlib
import subprocess
import time

import psutil
import pytest

from pubsub import Publisher, Queue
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
def running_agent(folder, *options):
    """Gives the process, and a function that gives the agent's own lines of the log."""
    with open(folder / "log", "w") as log:
        command = own_command("agent", "worker:app", *options)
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
