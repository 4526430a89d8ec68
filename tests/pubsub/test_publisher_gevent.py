"""A blocking publisher in programs whose threads are gevent's greenlets."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest

from pubsub import Queue
from tests.pubsub.test_publisher_lifetime import waiting

pytestmark = pytest.mark.skipif(os.name != "posix", reason="gunicorn needs fork")


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["plain", "preload"])
def test_a_gevent_worker_of_gunicorn_publishes(env, queue_name, preload, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, open(tmp_path / "log", "w") as log:
        command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--no-control-socket"]
        command += ["--graceful-timeout", "10"]
        gunicorn = subprocess.Popen(
            [*command, *preload, "-b", f"fd://{server.fileno()}", "tests.pubsub.gevent_app:app"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"QUEUE_NAME": queue_name},
            pass_fds=[server.fileno()],
            stderr=log,
        )
        address = server.getsockname()

    def get(number):
        connection = HTTPConnection(*address, timeout=20)
        try:
            connection.request("GET", f"/{number}")
            return connection.getresponse().read()
        finally:
            connection.close()

    try:
        with ThreadPoolExecutor(8) as threads:
            answers = set(threads.map(get, range(24)))
    finally:
        gunicorn.terminate()
        gunicorn.wait(60)
        print(logged := (tmp_path / "log").read_text())
    assert (answers, gunicorn.returncode) == ({b"published"}, 0)
    assert "Traceback" not in logged
    assert waiting(Queue(queue_name)) == list(range(-1, 24))


def test_greenlets_share_a_publisher_and_run_while_it_waits(env, queue_name):
    program = f"""
from gevent import monkey
monkey.patch_all()
import gevent
from wakeq import Publisher, Queue
publisher, queue, order = Publisher(), Queue({queue_name!r}, int), []

def publish(first):
    order.append("began")
    for n in range(first, first + 10):
        publisher.publish(queue, n)
    order.append("ended")

gevent.joinall([gevent.spawn(publish, n) for n in range(0, 200, 10)], raise_error=True)
assert order[:2] == ["began", "began"]
publisher.publish(queue, 200)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert waiting(Queue(queue_name)) == list(range(201))
