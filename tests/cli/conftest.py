from pathlib import Path

import pytest

WORKER = """
from listener import Listener, Reject
from pubsub import Queue

app = Listener(max_idle=0.1, {listener})

@app.on(Queue({name!r}, {queue}), {handler})
def handle(item):
    if item == "bad":
        raise Reject("no good")
    print("handled", item, flush=True)
    return item if {returns} else None
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, for commands and the files that they read."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "wakeq"))


@pytest.fixture
def write_worker(folder, queue_name):
    """Writes worker.py, with more arguments for its listener, queue or handler."""

    def write(listener="", queue="", handler=""):
        parts = {"listener": listener, "queue": queue, "handler": handler}
        source = WORKER.format(name=queue_name, returns="output" in handler, **parts)
        Path("worker.py").write_text(source)

    return write
