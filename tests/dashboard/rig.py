"""A browser that can reach only this machine, servers for it to open, and ready-made failures."""

import asyncio
import contextlib
import html
import re
import shutil
import socket
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from playwright.sync_api import sync_playwright

from pubsub.connection import Connection
from pubsub.queue_client import POISON
from pubsub.wire import Death, Pack
from tests.support.waiting import wait_until
from wakeq.dashboard.server import LocalServer

_SAME_ORIGIN = {"Sec-Fetch-Site": "same-origin"}
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    """While this is open, Playwright keeps an event loop running on this thread."""
    path = shutil.which("chromium")
    assert path, "These tests need Chromium on the PATH, such as Debian's package chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_FLAGS)
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def running(serve, stop):
    """Run `serve()` on an event loop in a thread of its own."""
    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join(30)
        assert not thread.is_alive()


@contextlib.contextmanager
def served(app, **options):
    """As `wakeq ui` serves it."""
    server = LocalServer(app, **options)
    with running(server.serve, server.stop):
        yield server


@contextlib.contextmanager
def hosted(site, *dashboards):
    """Serve an ASGI app that has mounted these dashboards. Gives its origin."""
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, timeout_graceful_shutdown=5))
    stopping = threading.Event()

    async def serve():
        serving = asyncio.create_task(server.serve([listening]))
        await asyncio.to_thread(stopping.wait)
        server.should_exit = True
        for dashboard in dashboards:
            await dashboard.close()
        await serving

    with socket.create_server(("127.0.0.1", 0)) as listening, running(serve, stopping.set):
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"


def fetch(url, form=None, headers=_SAME_ORIGIN):
    """A POST if there is a form. Gives the response, with its `text`."""
    data = None if form is None else urllib.parse.urlencode(form).encode()
    try:
        response = _opener.open(urllib.request.Request(url, data, headers), timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        response.text = html.unescape(response.read().decode())
    return response


def link(url, pattern):
    """The first address that matches, once the page at `url` has one."""
    found = wait_until(lambda: re.search(f'"([^"]*{pattern})"', fetch(url).text))
    return urllib.parse.urljoin(url, found[1])


def store_dead_letters(settings, queue, letters, traceback=""):
    """Store (id, reason, body) triples as a listener would, without running one."""

    async def store():
        connection = Connection(settings, Counter())
        client, waiting = connection.queue_client(queue), iter(letters)

        async def put_some():
            for id, reason, body in waiting:
                death = Death(reason, time.time(), traceback, "worker-1", 4242)
                pack = Pack([id], time.time(), [body], attempts=1, death=death)
                await client.put_pack(POISON, pack)

        try:
            await client.count(0)
            await asyncio.gather(*[put_some() for _ in range(16)])
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, store()).result()
