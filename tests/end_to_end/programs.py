"""The listener and the publishers that the end-to-end tests run as processes."""

import dataclasses
import logging
import os
import signal
import time
import traceback
from pathlib import Path

from listener import Delivery, Listener, Retry
from listener.rules import wake
from pubsub import Publisher, Queue
from tests.end_to_end.samples import Record, digest, records
from tests.support.processes import attend, record
from tests.support.standin import StubCredential
from triggers import LinkUp, WakeqError
from triggers._runtime.backoff import Backoff
from triggers.servicebus import ServiceBusAddress, Timing
from triggers.settings import choose_bus


def listen(queue, *, app=None, cover=None, timing=None, by_token=False, level="INFO", **handling):
    """Each item is a dict with a number `n`, and says what its handler must do.

    `cover` shortens the one that follows a link-up, and `timing` the Service Bus bus's waits.
    """
    logging.basicConfig(level=level)
    if cover is not None:
        wake.MAX_COVER = cover
    listener = Listener(**{"max_idle": 0.1, "bus": _bus(timing, by_token)} | (app or {}))
    if handling.pop("one_at_a_time", False):
        handling["serial_by"] = lambda item: "the same key"
    listener.on(Queue(queue), **handling)(_obey)
    listener.on_dead_letter(lambda letter: record("dead", letter.id))
    listener.events.subscribe(_note_link_up, LinkUp)
    listener.on_shutdown(lambda: record("shut down"))
    attend(listener)
    listener.run()


async def _note_link_up(event):
    record("link up")


def _obey(item, delivery: Delivery):
    record("started", item["n"])
    while "until" in item and not Path(item["until"]).exists():
        time.sleep(0.02)
    time.sleep(item.get("wait", 0))
    ends = time.monotonic() + item.get("compute", 0)
    while time.monotonic() < ends:
        sum(n * n for n in range(1000))
    if item.get("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if delivery.attempt <= item.get("failures", 0):
        raise ValueError("as ordered")
    if "payload" in item:
        record("payload", digest(item["payload"]))
    record("done", item["n"])


def _bus(timing, by_token):
    """The bus that the variables name, or None to leave it to them."""
    if (timing is None and not by_token) or "WAKEQ_BUS" not in os.environ:
        return None
    bus = choose_bus(None)
    if by_token:
        bus = ServiceBusAddress(bus.host, bus.topic, StubCredential())
    return dataclasses.replace(bus, timing=Timing(reconnect=Backoff(0.01, 0.05), **timing or {}))


def listen_with_schedule(queue, cover):
    """Each item is retried in an hour. The nightly tick is about 12 hours away."""
    if cover is not None:
        wake.MAX_COVER = cover
    listener = Listener(max_idle=0.1)
    listener.cron(f"{queue}-nightly", f"0 {(time.gmtime().tm_hour + 12) % 24} * * *")(print)

    @listener.on(Queue(queue))
    def fail(item):
        raise Retry(after=3600)

    attend(listener)
    listener.run()


def listen_for_records(queue):
    listener = Listener()

    @listener.on(Queue(queue, Record))
    def note(item):
        record("done", [item.n, digest(item)])

    attend(listener)
    listener.run()


def publish_records(queue, count):
    with Publisher() as publisher:
        record("stored", publisher.publish_many(Queue(queue, Record), records(count)))


def publish_one(queue, *, by_token=False, level="INFO"):
    logging.basicConfig(level=level)
    publisher = Publisher(bus=_bus(None, by_token))
    try:
        publisher.publish(Queue(queue), {"n": 0})
    except WakeqError:
        traceback.print_exc()
        os._exit(1)  # Closing would ring on for some seconds more.
