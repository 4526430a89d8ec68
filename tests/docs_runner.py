"""Runs the snippet in ./worker.py, and then feeds each handler that the snippet gave no item."""

import runpy
from datetime import UTC, datetime

import listener
from listener.testing import Harness

# An item for each queue that some snippet handles and does not publish to.
SAMPLES = {
    "charges": {"cents": 5},
    "emails": "ada@example.com",
    "entries": ("ada", 5),
    "exports": {"tenant": "ada"},
    "nightly": datetime(2030, 1, 1, 2, tzinfo=UTC),
    "reports": 1,
    "texts": "two words",
    "thumbnails": "https://example.com/cat.png",
    "urls": "https://example.com/",
    "webhooks": "https://example.com/hook",
    "webhooks-poison": "https://example.com/hook",
}

run = listener.Listener.run


def run_until_empty(app, **options):
    """A snippet that serves for ever is stopped once it has read its queues to the end."""
    if not options.get("until_empty"):
        for queue in app.queues:
            queue.on_queue_empty(lambda idle: app.stop() if idle > 2 else None)
    run(app, **options)
    assert not any(queue.query_state().failed for queue in app.queues)


def feed(app):
    unfed = [each.queue for each in app.queues if not each.query_state().handled]
    unfed = [queue for queue in unfed if not queue.name.startswith("wakeq-")]  # Not the snippet's.
    if not unfed:
        return
    with Harness(app) as harness:
        for queue in unfed:
            assert queue.name in SAMPLES, f"publish to {queue.name!r}, or add it to SAMPLES"
            harness.publish(queue, SAMPLES[queue.name])
        harness.drain()
        for queue in unfed:
            state = app[queue].query_state()
            assert state.handled and not state.failed, f"{queue.name!r} did not handle its sample"


if __name__ == "__main__":
    listener.Listener.run = run_until_empty
    for value in runpy.run_path("worker.py", run_name="__main__").values():
        if isinstance(value, listener.Listener):
            feed(value)
