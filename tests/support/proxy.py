"""A proxy in front of Azurite that counts, delays, limits and breaks requests."""

import json
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

from tests.support.azurite import connection_string
from tests.support.proxy_server import FAULTS

_SERVER = Path(__file__).with_name("proxy_server.py")


class Proxy:
    """Runs in its own process, and holds each request back for `delay` seconds.

    Faults are "500", "503", "reset-before" and "reset-after" (the request took effect), and
    "hang" (it takes no effect and is never answered).

    Operations are put, lease, peek, update, delete, count, create, drop and clear, and blob-put,
    blob-get, blob-delete, blob-scan and blob-create, and table-get, table-scan, table-commit (one
    write or several) and table-create.
    """

    def __init__(self, azurite, delay=0.0):
        self._arguments = [str(delay), *map(str, azurite.ports)]
        self._lock = threading.Lock()

    def __enter__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", _SERVER, *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.ports = json.loads(self.process.stdout.readline())
        self.queue_port, self.blob_port, self.table_port = self.ports
        self.connection_string = connection_string(*self.ports)
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.communicate()

    def requests(self):
        """How many requests have arrived, failed ones included."""
        return self.counts().total()

    def counts(self):
        """Those requests, by operation."""
        return Counter(self._ask("counts"))

    def latest(self, operation):
        """When the last request of this operation arrived, by `time.monotonic`."""
        return self._ask("latest", operation)

    def faults(self):
        """The faults dealt so far, by kind. "limited" counts the refusals of `limit`."""
        return Counter(self._ask("faults"))

    def fail(self, kind, times=1, operation=None):
        """Fail the next `times` requests, or the next of one operation."""
        self._ask("fail", _known(kind), times, operation)

    def refuse(self, status, code, times=1, detail="", operation=None):
        """Answer the next requests, or the next of one operation, with any of Azure's errors."""
        self._ask("fail", [status, code, detail], times, operation)

    def clear_slowly(self, times):
        """Answer the next clears as Azure does while a large queue is not yet empty."""
        self.refuse(500, "OperationTimedOut", times, operation="clear")

    def fail_randomly(self, rate, seed=0, kinds=FAULTS):
        """Fail this share of all requests from now on."""
        self._ask("fail_randomly", rate, seed, [_known(kind) for kind in kinds])

    def limit(self, per_second):
        """Answer 503 ServerBusy beyond this many messages a second on any one queue.

        Each message that is put, leased, updated or deleted counts once. A second's worth may
        come in a burst. None lifts the limit.
        """
        self._ask("limit", per_second)

    def heal(self):
        """Drop every planned fault, random faults and the limit."""
        self._ask("heal")

    def _ask(self, *command):
        with self._lock:
            print(json.dumps(command), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())


def _known(kind):
    if str(kind) not in FAULTS:
        raise ValueError(f"a fault is one of {FAULTS}, not {kind!r}")
    return str(kind)
