"""Jobs across real processes: racing submits, a cancel, and a listener that is killed."""

import subprocess
import sys

import pytest

from tests.support.waiting import wait_until
from wakeq import Admin, JobStatus, Publisher, Queue

LISTENER = """
import os, sys, time
from wakeq import Delivery, Listener, Queue

app = Listener()

def note(text):
    with open("runs", "a") as runs:
        print(text, file=runs)

@app.on(Queue(sys.argv[1]), lease=5)
def handle(item, delivery: Delivery):
    note(item)
    if item == "until cancelled":
        while not delivery.stopping:
            time.sleep(0.01)
        note("stopped")
    if item == "die" and not os.path.exists("died"):
        open("died", "w").close()
        os._exit(1)
    return "x" * 100_000 if item == "large" else item

app.run()
"""
RACER = """
import sys
from concurrent.futures import ThreadPoolExecutor
from wakeq import Publisher, Queue

with Publisher() as publisher, ThreadPoolExecutor(25) as pool:
    print("ready", flush=True)
    input()
    submit = lambda n: publisher.submit(Queue(sys.argv[1]), f"{sys.argv[2]}-{n}", id="one")
    print(*{job.result(60) for job in list(pool.map(submit, range(25)))})
"""


@pytest.fixture
def start(tmp_path, queue_name, monkeypatch):
    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "store"))
    started = []

    def start(program, *arguments):
        command = [sys.executable, "-c", program, queue_name, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").touch()
    return lambda: (tmp_path / "runs").read_text().splitlines()


def test_100_racing_submits_from_four_processes_give_one_run(start, runs, queue_name):
    start(LISTENER), start(LISTENER)
    racers = [start(RACER, str(number)) for number in range(4)]
    for racer in racers:
        assert racer.stdout.readline() == "ready\n"
    for racer in racers:
        print(file=racer.stdin, flush=True)
    results = {racer.stdout.readline().strip() for racer in racers}
    with Admin() as admin:
        wait_until(lambda: not admin.depth(Queue(queue_name)).messages)
    assert len(runs()) == 1
    assert results == set(runs())


def test_a_load_is_counted_exactly_after_its_listener_dies(start, queue_name):
    items = [*range(1500), "die", *range(500)]
    with Publisher() as publisher:
        job = publisher.submit_many(Queue(queue_name), items, id="a")
        assert start(LISTENER).wait(60) == 1
        start(LISTENER)
        assert job.wait(60) == JobStatus("a", "done", 2001, 2001, 0)


def test_results_and_cancels_cross_processes_on_azure(
    start, runs, queue_name, azurite, standin, monkeypatch
):
    monkeypatch.setenv("WAKEQ_STORAGE", azurite.connection_string)
    monkeypatch.setenv("WAKEQ_BUS", standin.connection_string)
    monkeypatch.setenv("WAKEQ_TOPIC", queue_name)
    queue = Queue(queue_name)
    start(LISTENER)
    with Publisher() as publisher:
        assert publisher.submit(queue, "large", id="a/b #é").result(60) == "x" * 100_000
        assert publisher.submit_many(queue, range(3)).wait(60).done == 3
        job = publisher.submit(queue, "until cancelled")
        wait_until(lambda: "until cancelled" in runs())
        assert job.cancel().state == "cancelled"
        wait_until(lambda: "stopped" in runs(), 20)
