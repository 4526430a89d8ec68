"""How soon each page of the dashboard is useful, with many queues and many dead letters.

Each page is the first that a new dashboard serves, so it competes with the first count of every
queue. Its queue is the one that is counted last.
"""

import time
from unittest import mock

from benchmarks.report import Results
from benchmarks.rig import Site, local_azure
from listener import Listener
from pubsub import Publisher, Queue
from pubsub.settings import read_settings
from tests.dashboard.rig import chromium, link, served, store_dead_letters
from tests.support.waiting import wait_until

TRACEBACK = '  File "/app/billing.py", line 42, in bill\n    return rates[country]\n' * 12


def run(quick):
    queues, letters = (5, 100) if quick else (100, 10_000)
    results = Results()
    with local_azure() as azure, chromium() as browser:
        page = browser.new_page()
        for name, where in ("Embedded", None), ("Azurite", azure):
            with Site(where) as site, mock.patch.dict("os.environ", site.env):
                app, last = fill(queues, letters)
                for title, took in first_pages(page, app, last):
                    results.note(f"{name}: {title}", took, "{} s")
                listing, listed = list_all(page, app, last)
                results.note(f"{name}: listing all {letters:,} dead letters", listing, "{} s")
                results.note(f"{name}: their page, once listed", listed, "{} s")
    return [results]


def fill(queue_count, letter_count):
    """Every queue has work. Gives the app, and the queue that has the dead letters and a job."""
    queues = [Queue(f"queue-{number:03}") for number in range(queue_count)]
    app, last = Listener(), queues[-1]
    with Publisher() as publisher:
        for queue in queues:
            app.on(queue)(lambda item: None)
            publisher.publish_many(queue, range(50))
        publisher.submit(last, 0, id="report")
    letters = [(f"id-{n}", f"KeyError: {n % 40}", b'{"cents":5}') for n in range(letter_count)]
    store_dead_letters(read_settings(), last, letters, TRACEBACK)
    return app, last


def first_pages(page, app, queue):
    home = f"queues/{queue.name}"
    with served(app) as server:
        group, letter = (
            link(f"{server.url}{home}/dead", pattern).removeprefix(server.url)
            for pattern in (r"reasons/\w+", r"letters/\w+")
        )
    pages = {
        "the overview's first counts": ("", "#queues .badge"),
        "all of the overview's counts": ("", f"#queue-{queue.name} .badge"),
        "the queues with dead letters": ("dead", "#queues td"),
        "a queue's items": (home, "#waiting td"),
        "a queue's dead letters": (f"{home}/dead", "article"),
        "one reason": (group, "#letters td"),
        "one dead letter": (letter, "#traceback pre"),
        "a job": (f"{home}/jobs?id=report", "#done"),
    }
    for title, (path, selector) in pages.items():
        with served(app) as server:
            yield title, seconds_until(page, server.url + path, selector)
            page.goto("about:blank")


def list_all(page, app, queue):
    """The seconds until the list is shown, and those to load it while they are being put back."""
    with served(app) as server:
        dead = f"{server.url}queues/{queue.name}/dead"
        page.goto(dead)
        page.get_by_role("button", name="List all").click()
        began = time.monotonic()
        page.get_by_text("The list was made").wait_for(timeout=300_000)
        return time.monotonic() - began, seconds_until(page, dead, "article")


def seconds_until(page, url, selector):
    began = time.monotonic()
    page.goto(url, wait_until="commit")
    wait_until(page.locator(selector).count)
    return time.monotonic() - began
