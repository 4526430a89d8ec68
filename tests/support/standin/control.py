"""Starts the stand-in's process, and tells it which faults to show."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.support.standin.keys import KEY, ensure_certificate


@dataclass(frozen=True)
class Stats:
    """Counters run on across restarts."""

    topics: list[str]
    subscriptions: dict[str, int]
    """Each one's depth."""
    filters: dict[str, list[str | None]]
    """The subjects that each subscription takes; None is all."""
    rules: dict[str, int]
    """How many rules each subscription has."""
    connections: int
    """AMQP connections that are open now."""
    connections_made: int = 0
    websockets: int = 0
    sends: int = 0
    deliveries: int = 0
    peeks: int = 0
    throttled: int = 0
    management_calls: int = 0
    credits: int = 0
    """What the Standard tier would have charged against its 1,000 a second."""


class StandIn:
    """A Service Bus namespace on 127.0.0.1. A client process needs `env` in its environment."""

    def __enter__(self):
        certificate = str(ensure_certificate())
        self.env = {"SSL_CERT_FILE": certificate, "REQUESTS_CA_BUNDLE": certificate}
        # Bound but never listening, this keeps the port ours while the process is dead.
        self._reservation = socket.socket()
        self._reservation.bind(("127.0.0.1", 0))
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.port = self._reservation.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        self.connection_string = (
            f"Endpoint=sb://{self.host};SharedAccessKeyName=test;SharedAccessKey={KEY};"
            "UseDevelopmentEmulator=true"
        )
        self._folder = tempfile.TemporaryDirectory(prefix="standin-")
        self._lock = threading.Lock()
        self._process = None
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._reservation.close()
        self._folder.cleanup()

    def start(self):
        with self._lock:
            if self._process:
                return
            arguments = map(str, [self.port, Path(self._folder.name, "state"), os.getpid()])
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.standin.server", *arguments],
                cwd=Path(__file__).resolve().parents[3],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C is for the parent, which then cleans up.
            )
            self._answer()

    def kill(self):
        """End the process without telling its clients. What it stored survives, as in Azure."""
        with self._lock:
            if self._process:
                self._process.communicate('["die"]\n')
                self._process = None

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        """Keep every socket open and answer nothing. Commands still work."""
        self._ask("freeze", True)

    def thaw(self):
        self._ask("freeze", False)

    def stats(self, topic=None):
        """`topic` narrows `subscriptions`, `filters` and `rules`."""
        return Stats(**self._ask("stats", topic))

    def throttle(self, n, *, management=False):
        """Answer "busy" to the next `n` sends, or management calls."""
        self._ask("throttle", "management" if management else "sends", n)

    def throttle_peeks(self, n):
        self._ask("throttle", "peeks", n)

    def limit_credits(self, per_second=1000):
        """Answer "busy" once a second's credits are spent.

        Until this is called they are only counted, as a test's pace depends on its machine.
        """
        self._ask("switch", "credits_per_second", per_second)

    def limit_subscriptions(self, per_topic):
        self._ask("switch", "max_subscriptions", per_topic)

    def limit_topic_size(self, size):
        """Refuse sends to a topic whose subscriptions hold this many bytes between them."""
        self._ask("switch", "max_topic_bytes", size)

    def fail_token_checks(self, n, status=500):
        """Answer the next `n` put-token requests with 401, 404, 500 or 503, whatever the token."""
        self._ask("fail_token_checks", [status] * n)

    def drop_links(self, how="idle"):
        """Detach links as "idle" or "silent" (no error); "close" or "reset" their connections.

        "stall" leaves them looking open, while nothing passes over them.
        """
        self._ask("drop_links", how)

    def delete_subscription(self, name=None, *, quietly=False):
        """Delete one, or all. Done `quietly`, their receivers are not told."""
        self._ask("delete_subscription", name, quietly)

    def delete_topic(self, name=None):
        self._ask("delete_topic", name)

    def skip_time(self, seconds):
        """Age messages and subscriptions. One with no receiver counts as unread after 300 s."""
        self._ask("skip_time", seconds)

    def deny_management(self, on=True):
        self._ask("switch", "deny_management", on)

    def reject_key(self, on=True):
        """Refuse every key and token from now on. Links that are open stay open."""
        self._ask("switch", "reject_key", on)

    def basic_tier(self, on=True):
        self._ask("switch", "basic_tier", on)

    def _ask(self, *command):
        with self._lock:
            if not self._process:
                raise RuntimeError("the stand-in was killed; call start() first")
            print(json.dumps(command), file=self._process.stdin, flush=True)
            return self._answer()

    def _answer(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("the stand-in ended; its standard error says why")
        return json.loads(line)
