"""Runs functions in processes of their own, and reads what they record.

A child's standard output is its journal: a file of JSON lines that outlives any SIGKILL.
"""

import asyncio
import contextlib
import dataclasses
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tests.support.waiting import wait_until

TIMEOUT = 60
_STATES, _MEMORY = b"s", b"m"


def record(kind, value=None):
    """In a child: add a line to the journal, unbuffered, from any thread."""
    os.write(1, json.dumps([kind, value]).encode() + b"\n")


def attend(app):
    """In a child: answer the parent's questions, and end when it does. This takes no thread."""

    def answer():
        question = os.read(0, 1)
        if question == _STATES:
            record("answer", [dataclasses.asdict(queue.query_state()) for queue in app.queues])
        elif question == _MEMORY:
            gc.collect()
            record("answer", len(gc.get_objects()))
        else:
            os._exit(1)

    @app.on_startup
    async def listen_to_parent():
        asyncio.get_running_loop().add_reader(0, answer)
        record("ready")


class Child:
    """Runs `program(**arguments)`, which must be a module's function with JSON arguments."""

    def __init__(self, files, program, arguments):
        self._log_path, journal_path = files.with_suffix(".log"), files.with_suffix(".journal")
        call = [program.__module__, program.__name__, json.dumps(arguments)]
        with open(journal_path, "ab") as journal, open(self._log_path, "ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, *call],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=journal,
                stderr=log,
                bufsize=0,
            )
        self._journal_path, self._offset = journal_path, 0
        self._records = defaultdict(list)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def running(self):
        return self.process.poll() is None

    def records(self, kind):
        if self._journal_path.stat().st_size > self._offset:
            with open(self._journal_path, "rb") as journal:
                journal.seek(self._offset)
                whole_lines, newline, _ = journal.read().rpartition(b"\n")
            self._offset += len(whole_lines + newline)
            for each_kind, value in map(json.loads, whole_lines.splitlines()):
                self._records[each_kind].append(value)
        return self._records[kind]

    def wait_for(self, kind, count=1, timeout=TIMEOUT):
        """Give the records of this kind, once there are `count`."""
        wait_until(lambda: len(self.records(kind)) >= count or not self.running, timeout)
        assert len(self.records(kind)) >= count, f"it ended before {kind!r}:\n{self.log}"
        return self.records(kind)

    def state(self):
        """The `QueueState` of its one queue, as a dict. The child must have called `attend`."""
        (state,) = self._ask(_STATES)
        return state

    def live_objects(self):
        """How many the garbage collector tracks, after a collection."""
        return self._ask(_MEMORY)

    def is_asleep(self):
        return all(q["state"] == "asleep" and q["link"] == "up" for q in self._ask(_STATES))

    def wait_asleep(self):
        wait_until(self.is_asleep, TIMEOUT)
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        """Give the exit code."""
        return self.process.wait(TIMEOUT)

    def succeed(self):
        assert self.wait() == 0, self.log
        return self

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.succeed()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    def _ask(self, question):
        answered = len(self.records("answer"))
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(question)
        return self.wait_for("answer", answered + 1)[-1]


class Processes:
    """Starts children with this process's environment, and kills those left at the end."""

    def __init__(self, folder):
        self._folder, self.children = Path(folder), []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for child in self.children:
            child.kill()

    def start(self, program, **arguments):
        files = self._folder / f"{program.__name__}-{len(self.children)}"
        self.children.append(Child(files, program, arguments))
        return self.children[-1]

    def records(self, kind):
        """Of every child, living or dead."""
        return [value for child in self.children for value in child.records(kind)]


if __name__ == "__main__":
    module, function, arguments = sys.argv[1:]
    getattr(importlib.import_module(module), function)(**json.loads(arguments))
