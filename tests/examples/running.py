"""Starts an example by its command, and reads what it prints."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


def _command(module, arguments, cwd):
    return {
        "args": [sys.executable, "-m", module, *map(str, arguments)],
        "cwd": cwd,
        "env": os.environ | {"PYTHONPATH": str(ROOT)},
    }


def run(module, *arguments, cwd):
    return subprocess.run(**_command(module, arguments, cwd), capture_output=True, text=True)


def post(port, order):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(
            "POST", "/orders", json.dumps(order), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


class Service:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def lines(self, containing=""):
        return [line for line in self._log.read_text().splitlines() if containing in line]

    def wait_for(self, text, times=1):
        def seen_or_ended():
            return len(self.lines(text)) >= times or self.process.poll() is not None

        wait_until(seen_or_ended, timeout=60)
        assert len(self.lines(text)) >= times, self.lines()
        return self.lines(text)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


@contextmanager
def started(module, *arguments, cwd):
    log = cwd / f"{module}.log"
    with log.open("w") as output:
        process = subprocess.Popen(**_command(module, arguments, cwd), stdout=output, stderr=output)
    service = Service(process, log)
    try:
        yield service
    finally:
        try:
            service.stop()
        finally:
            process.kill()
