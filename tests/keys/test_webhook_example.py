"""The webhook example, against a partner's server on this machine."""

import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from examples import webhooks
from examples.webhooks import Hook, app, hooks
from listener.testing import Harness


class Partner(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((app.now(), hook["customer"], hook["event"]))
        self.send_response(503 if hook["event"] == "refused" else 204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def partner(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Partner) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_each_customer_is_in_order_and_each_partner_has_its_own_rate(partner):
    customers = {"a": "p", "b": "p", "c": "p", "d": "q"}
    with Harness(app) as harness:
        for n in range(20):
            for customer, name in customers.items():
                hook = Hook(customer=customer, partner=name, url=partner.url, event=str(n))
                harness.publish(hooks, hook)
        harness.drain()
    for customer in customers:
        assert [int(event) for _, who, event in partner.calls if who == customer] == [*range(20)]
    p, q = ([at for at, who, _ in partner.calls if customers[who] == name] for name in "pq")
    assert p[-1] - p[0] > timedelta(seconds=5)
    assert q[-1] - q[0] < timedelta(seconds=4)


def test_a_refused_hook_holds_its_customer_for_three_days(partner):
    with Harness(app, raise_errors=False) as harness:
        began = app.now()
        for customer, event in [("a", "refused"), ("a", "next"), ("b", "other")]:
            harness.publish(
                hooks, Hook(customer=customer, partner="p", url=partner.url, event=event)
            )
        harness.drain()
        assert len(harness.dead_letters(hooks)) == 1
    waited = {event: at - began for at, _, event in partner.calls}
    assert waited["other"] < timedelta(seconds=5)
    assert timedelta(days=3) <= waited["refused"] <= waited["next"] < timedelta(days=3, minutes=5)


def test_it_is_under_40_lines():
    assert len(Path(webhooks.__file__).read_text().splitlines()) < 40
