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
from tests.dashboard.rig import chromium, fetch, link, served, store_dead_letters

TRACEBACK = '  File "/app/billing.py", line 42, in bill\n    return rates[country]\n' * 12


def run(quick):
    queues, letters = (5, 100) if quick else (100, 10_000)
    results = Results()
    with local_azure() as azure, chromium() as browser:
        for name, limit, where in ("Embedded", 1, None), ("Azurite", 3, azure):
            with Site(where) as site, mock.patch.dict("os.environ", site.env):
                measure(browser, results, name, limit, queues, letters)
    return [results]


def measure(browser, results, name, limit, queue_count, letter_count):
    queues = [Queue(f"queue-{number:03}") for number in range(queue_count)]
    app, last = Listener(), queues[-1]
    with Publisher() as publisher:
        for queue in queues:
            app.on(queue)(lambda item: None)
            publisher.publish_many(queue, range(50))
        publisher.submit(last, 0, id="report")
    letters = [(f"id-{n}", f"KeyError: {n % 40}", b'{"cents":5}') for n in range(letter_count)]
    store_dead_letters(read_settings(), last, letters, TRACEBACK)
    home, page = f"queues/{last.name}", browser.new_page()

    def seconds_until(url, selector):
        began = time.monotonic()
        page.goto(url, wait_until="commit")
        page.wait_for_function(f"() => document.querySelector({selector!r})", polling=20)
        return time.monotonic() - began

    with served(app) as server:
        group, letter = (
            link(f"{server.url}{home}/dead", pattern).removeprefix(server.url)
            for pattern in (r"reasons/\w+", r"letters/\w+")
        )
    pages = {
        "the overview, first counts": ("", "#queues .badge"),
        "the overview, every count": ("", f"#queue-{last.name} .badge"),
        "the queues with dead letters": ("dead", "#queues td"),
        "a queue's items": (home, "#waiting td"),
        "a queue's dead letters": (f"{home}/dead", "article"),
        "one reason": (group, "#letters td"),
        "one dead letter": (letter, "#traceback pre"),
        "a job": (f"{home}/jobs?id=report", "#done"),
    }
    for title, (path, selector) in pages.items():
        with served(app) as server:
            took = seconds_until(server.url + path, selector)
            page.goto("about:blank")
        results.at_most(f"{name}: {title}", took, limit, "{} s")

    with served(app) as server:
        dead = f"{server.url}{home}/dead"
        began = time.monotonic()
        fetch(f"{dead}/list", {})
        page.goto(dead)
        page.get_by_text(f"Listed {letter_count:,}").wait_for(timeout=600_000)
        results.note(f"{name}: listing every dead letter", time.monotonic() - began, "{} s")
        took = seconds_until(dead, "article")
        results.at_most(f"{name}: a queue's dead letters, all listed", took, limit, "{} s")
    page.close()
