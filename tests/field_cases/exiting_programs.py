"""Programs that fork or call `sys.exit`, which `test_forks_and_exits` runs as processes."""

import asyncio
import logging
import os
import signal
import sys
import warnings

from listener import Delivery, Listener
from pubsub import Publisher, Queue
from tests.support.processes import attend, record

jobs = Queue("jobs", int)
sharded = Queue("sharded", int, shards=16)


def _exit_code_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def listen_and_fork(kind):
    """The child of an odd item calls `sys.exit(3)`, and that of an even one returns."""
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    app, listener_pid = Listener(), os.getpid()

    def handle(item):
        if os.getpid() != listener_pid:
            record("taken by a child", item)
            os._exit(99)
        if child := os.fork():
            record("ended", [item, _exit_code_of(child)])
            return
        signal.alarm(5)  # A child that hangs must not outlive the test.
        if item % 2:
            sys.exit(3)

    async def handle_async(item):
        handle(item)

    if kind == "batch":
        app.on_batch(jobs, size=1, concurrency=1)(lambda items: handle(*items))
    else:
        timeout = 60 if kind == "def with timeout" else None
        app.on(jobs, concurrency=1, timeout=timeout)(handle_async if kind == "async" else handle)
    attend(app)
    app.run()


def listen_and_exit_in_a_subtask(own_loop):
    """Item 0 has the subtask, which exits while the other items are running."""
    handler = logging.Handler()
    handler.emit = lambda entry: record("logged", handler.format(entry))
    logging.getLogger("wakeq").addHandler(handler)
    app, exited = Listener(shutdown_timeout=1), asyncio.Event()

    async def subtask():
        exited.set()
        sys.exit(3)

    @app.on(jobs, max_attempts=1)
    async def handle(item, delivery: Delivery):
        await (exited.wait() if item else asyncio.create_task(subtask()))
        record("done", [item, delivery.attempt])

    app.on_dead_letter(lambda letter: record("dead", [letter.body.decode(), letter.reason]))
    attend(app)
    if own_loop:
        asyncio.run(app.serve())
    else:
        app.run()


def publish_from_children(children):
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    with Publisher() as publisher:
        publisher.publish(jobs, 0)
        for item in range(children):
            if not (child := os.fork()):
                publisher.publish_many(sharded, [item] * 1000)  # Few items would stay on shard 0.
                os._exit(0)
            assert _exit_code_of(child) == 0
