"""The time from a publish to a sleeping agent's first request to its target, and its idling."""

import os
import queue
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.report import Results
from benchmarks.rig import Site, local_azure
from pubsub import Publisher, Queue
from wakeq.cli.shared import own_command

JOBS = Queue("jobs", int)
WORKER = """
import os, time
from wakeq import Listener, Queue

app = Listener()
app.on(Queue("jobs", int))(print)

def scale(instances):
    os.write(1, f"asked {instances} {time.time()}\\n".encode())  # One write, so it stays whole.
"""


def measure(site, samples, idle_seconds):
    """Each sample's seconds and, behind a proxy, the requests that the agent makes asleep."""
    folder = Path(site.enter_context(tempfile.TemporaryDirectory()))
    (folder / "worker.py").write_text(WORKER)
    agent = subprocess.Popen(
        own_command("agent", "worker:app", "--callback", "worker:scale", "--cooldown", "0"),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    lines = queue.SimpleQueue()
    threading.Thread(target=lambda: [*map(lines.put, agent.stdout)], daemon=True).start()

    def read_until(*phrases):
        awaited = set(phrases)
        while awaited:
            line = lines.get(timeout=60)
            awaited = {phrase for phrase in awaited if phrase not in line}
        return line

    delays, requests = [], None
    try:
        with Publisher() as publisher:
            publisher.publish(Queue("warm-up", int), 0)
            read_until("is asleep")
            if site.proxy:
                before = site.proxy.requests()
                time.sleep(idle_seconds)
                requests = site.proxy.requests() - before
            for _ in range(samples):
                began = time.time()
                publisher.publish(JOBS, 0)
                delays.append(float(read_until("asked 1").split()[-1]) - began)
                site.admin.purge(JOBS)
                read_until("asked 0", "is asleep")
                time.sleep(0.6)  # So that the next item is a lone one, not part of a stream.
    finally:
        agent.terminate()
        agent.wait()
    return delays, requests


def run(quick):
    samples, idle_seconds = (2, 1) if quick else (11, 5)
    results = Results()
    with local_azure() as azure:
        for store, where in (("Embedded", None), ("Azurite", azure)):
            with Site(where) as site, patch.dict(os.environ, site.env):
                delays, requests = measure(site, samples, idle_seconds)
            case = f"{store}, publish to the request for an instance"
            results.note(f"{case}, p50", 1000 * statistics.median(delays), "{} ms")
            results.note(f"{case}, worst", 1000 * max(delays), "{} ms")
    results.note(f"Azurite, storage requests in {idle_seconds} s asleep", requests)
    return [results]
