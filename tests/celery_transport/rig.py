"""Runs the project's stock `celery` commands, and reads what its tasks record."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from tests.celery_transport.project import make_app
from tests.support.waiting import wait_until
from wakeq import Admin
from wakeq.celery import queue_for

CELERY = [sys.executable, "-m", "celery", "-A", "tests.celery_transport.project"]


class Command:
    def __init__(self, arguments, env, log):
        self._log = log
        with open(log, "w") as output:
            self.process = subprocess.Popen(
                arguments,
                env=env,
                cwd=Path(__file__).parents[2],
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def saying(self, text):
        wait_until(lambda: text in self.log or self.process.poll() is not None, 60)
        assert text in self.log, self.log
        return self

    def kill(self):
        """Ends its pool too."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Site(contextlib.ExitStack):
    """An app with a queue of its own. With no `storage` among the options, it is embedded."""

    def __init__(self, folder, settings=(), **options):
        super().__init__()
        self.folder, self.name = folder, f"q{uuid.uuid4().hex[:16]}"
        self.queue = queue_for(self.name)
        (folder / "results").mkdir()
        (folder / "journal").touch()
        self.options = {"storage": str(folder / "store"), "topic": self.name} | options
        self.settings = {"broker_transport_options": self.options} | dict(settings)
        self.app = self.enter_context(make_app(str(folder), self.name, self.settings))
        self.admin = self.enter_context(Admin(storage=self.options["storage"], bus="none"))

    def start(self, *arguments, **settings):
        project = json.dumps([str(self.folder), self.name, self.settings | settings])
        log = self.folder / f"{uuid.uuid4().hex}.log"
        command = Command(arguments, os.environ | {"CELERY_PROJECT": project}, log)
        self.callback(command.kill)
        return command

    def worker(self, pool, concurrency, *arguments, mingle=False, **settings):
        name = f"{uuid.uuid4().hex[:8]}@test"
        flags = ["-P", pool, "-c", str(concurrency), "-n", name, "-l", "info", *arguments]
        flags += [] if mingle else ["--without-mingle"]
        worker = self.start(*CELERY, "worker", *flags, **settings)
        worker.name = name
        return worker.saying(" ready.")

    def __getitem__(self, task):
        return self.app.tasks[task]

    def inspect(self, worker):
        return self.app.control.inspect([worker.name], timeout=30)

    def runs(self, label):
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["label"] == label]

    def wait_for_runs(self, label, count=1):
        wait_until(lambda: len(self.runs(label)) >= count)
        return self.runs(label)

    def open(self, gate):
        (self.folder / gate).touch()

    def wait_until_empty(self):
        wait_until(lambda: not self.admin.depth(self.queue).messages)
