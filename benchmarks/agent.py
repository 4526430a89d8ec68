"""Measures the time from a publish to the sleeping agent's first request to its target.

python -m benchmarks.agent [--samples N]

The agent is a process of its own. The time runs from just before `publish` is called, on a
publisher whose connections are open, to the call of the agent's callback.
"""

import argparse
import contextlib
import os
import queue
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from listener.cli.shared import own_command
from pubsub import Admin, Publisher, Queue
from tests.support.azurite import Azurite
from tests.support.standin import StandIn

JOBS = Queue("jobs", int)
WORKER = """
import time
from listener import Listener
from pubsub import Queue

app = Listener()
app.on(Queue("jobs", int))(print)

def scale(instances):
    print("asked", instances, time.time(), flush=True)
"""


@contextlib.contextmanager
def embedded(folder: Path) -> Iterator[dict[str, str]]:
    yield {"storage": str(folder / "store"), "bus": str(folder / "store")}


@contextlib.contextmanager
def emulated(folder: Path) -> Iterator[dict[str, str]]:
    with Azurite() as azurite, StandIn() as standin:
        os.environ.update(standin.env)
        yield {"storage": azurite.connection_string, "bus": standin.connection_string}


def measure(folder: Path, settings: dict[str, str], samples: int) -> list[float]:
    (folder / "worker.py").write_text(WORKER)
    agent = subprocess.Popen(
        own_command("agent", "worker:app", "--callback", "worker:scale", "--cooldown", "0"),
        cwd=folder,
        env=os.environ | {f"WAKEQ_{name.upper()}": value for name, value in settings.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=lambda: [*map(lines.put, agent.stdout)], daemon=True).start()

    def read_until(*phrases: str) -> str:
        awaited = set(phrases)
        while awaited:
            line = lines.get(timeout=60)
            awaited = {phrase for phrase in awaited if phrase not in line}
        return line

    delays = []
    try:
        with Publisher(**settings) as publisher, Admin(**settings) as admin:
            publisher.publish(Queue("warm-up", int), 0)
            read_until("is asleep")
            for _ in range(samples):
                began = time.time()
                publisher.publish(JOBS, 0)
                delays.append(float(read_until("asked 1").split()[-1]) - began)
                admin.purge(JOBS)
                read_until("asked 0", "is asleep")
                time.sleep(0.6)  # So that the next item is a lone one, not part of a stream.
    finally:
        agent.terminate()
        agent.wait()
    return delays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=20)
    samples = parser.parse_args().samples
    print(f"Publish to first request, {samples} samples (the goal is 250 ms)")
    for name, backend in {"embedded store": embedded, "Azurite and stand-in": emulated}.items():
        with tempfile.TemporaryDirectory() as folder, backend(Path(folder)) as settings:
            delays = [1000 * delay for delay in measure(Path(folder), settings, samples)]
        print(f"{name:22} median {statistics.median(delays):6.1f} ms   worst {max(delays):6.1f} ms")


if __name__ == "__main__":
    main()
