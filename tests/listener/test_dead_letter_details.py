"""What a dead letter says of itself, and how dead letters are selected and edited."""

import asyncio
import base64
import dataclasses
import itertools
import logging
import os
import pickle
import random
import socket

import pytest
import sentry_sdk
from pydantic import BaseModel
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from tests.support.virtual import virtual
from tests.support.waiting import until
from wakeq import Delivery, Harness, InvalidItem, Listener, Queue, Reject


class Invoice(BaseModel):
    number: int
    country: str = "??"


invoices, texts = Queue("invoices", Invoice), Queue("texts", str)


def look_up_rate(invoice):
    password = "".join(reversed("2retnuh"))  # noqa: F841
    return {"de": 19}[invoice.country]


async def dead_letters_after(world, queue, handler, items, **options):
    app = world.listener()
    app.on(queue, **options)(handler)
    await world.publisher.publish_many(queue, items)
    await world.start(app)
    return await world.admin.dead_letters(queue)


@virtual
async def test_a_dead_letter_has_its_traceback_host_and_typed_item_but_no_locals(world):
    items = [Invoice(number=1), Invoice(number=2, country="de")]
    [letter] = await dead_letters_after(world, invoices, look_up_rate, items, max_attempts=2)
    assert letter.item == items[0]
    assert (letter.host, letter.pid) == (socket.gethostname(), os.getpid())
    assert "in look_up_rate" in letter.traceback
    assert letter.traceback.endswith("KeyError: '??'\n")
    assert "hunter2" not in letter.traceback
    assert pickle.loads(pickle.dumps(letter)) == letter
    assert dataclasses.asdict(letter)["reason"] == "KeyError: '??'"


@virtual
async def test_each_item_of_a_pack_keeps_its_own_latest_attempts(world):
    async def handle(text, delivery: Delivery):
        raise ValueError(f"{text} {delivery.attempt}")

    options = {"max_attempts": 7, "retry_delay": 3, "max_retry_delay": 3}
    letters = await dead_letters_after(world, texts, handle, ["a", "b"], **options)
    assert len(letters) == 2
    for letter in letters:
        reasons = [attempt.reason for attempt in letter.history]
        assert reasons == [f"ValueError: {letter.item} {n}" for n in range(3, 8)]
        assert all(a.at < b.at for a, b in itertools.pairwise(letter.history))


@pytest.mark.parametrize("item_bytes", [10, 45_500])
@virtual
async def test_a_long_traceback_is_cut_to_fit_and_holds_no_key(world, item_bytes):
    noise, setting = random.Random(1), "AccountKey=c2VjcmV0;"

    async def handle(text):
        lines = "\n".join(noise.randbytes(40).hex() for _ in range(500))
        raise Reject("no") from OSError(f"{lines} {setting}")

    text = base64.b64encode(noise.randbytes(item_bytes)).decode()
    [letter] = await dead_letters_after(world, texts, handle, [text])
    assert letter.item == text
    assert letter.traceback.endswith("Reject: no\n")
    assert len(letter.traceback) <= 6000
    assert "c2VjcmV0" not in letter.traceback


def test_sentry_reports_a_dead_letter_once_with_its_exception():
    events = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    app = Listener()
    app.on(invoices, max_attempts=3)(look_up_rate)
    # Version 2 of the SDK has this integration by default. Its others would patch this process.
    logs = LoggingIntegration(event_level=logging.ERROR)
    integrations = {"default_integrations": False, "integrations": [logs]}
    sentry_sdk.init("http://key@127.0.0.1:1/1", transport=InMemory, **integrations)
    try:
        with Harness(app, raise_errors=False) as harness:
            item_id = harness.publish(invoices, Invoice(number=1))
            harness.drain()
    finally:
        sentry_sdk.get_global_scope().set_client(None)
    [event] = events
    [exception] = event["exception"]["values"]
    assert exception["type"] == "KeyError"
    assert exception["stacktrace"]["frames"][-1]["function"] == "look_up_rate"
    assert event["extra"].items() >= {"queue": "invoices", "item_id": item_id, "attempt": 3}.items()


@virtual
async def test_dead_letters_are_selected_by_reason_and_age(world):
    app, admin = world.listener(), world.admin

    @app.on(texts)
    async def handle(text):
        raise Reject(text)

    await world.start(app)
    await world.publisher.publish_many(texts, [f"old {kind}" for kind in ["x"] * 40 + ["y"]])
    await asyncio.sleep(1000)
    await world.publisher.publish_many(texts, ["new x", "new y"])
    await world.asleep(app)
    app.stop()
    await until(lambda: app[texts].query_state().state == "stopped")

    async def listed(**selection):
        return sorted(letter.item for letter in await admin.dead_letters(texts, **selection))

    assert await listed(reason=" y") == ["new y", "old y"]
    assert await listed(reason=" y", older_than=500) == ["old y"]
    assert await listed(reason="new", limit=1) in (["new x"], ["new y"])
    assert await admin.purge_dead(texts, reason=" x", older_than=500) == 40
    assert await admin.redrive(texts, reason="new") == 2
    assert await listed() == ["old y"]
    with pytest.raises(ValueError, match="reason must be text"):
        await admin.purge_dead(texts, reason="")


@pytest.mark.parametrize("country", ["fr", "x" * 2_000_000], ids=["small", "in a blob"])
@virtual
async def test_a_redrive_can_replace_the_item_once_that_is_valid(world, country):
    handled = []

    def handle(invoice, delivery: Delivery):
        handled.append((look_up_rate(invoice), delivery.id))

    items = [Invoice(number=1, country=country)]
    [letter] = await dead_letters_after(world, invoices, handle, items, max_attempts=1)
    with pytest.raises(InvalidItem, match="number"):
        await world.admin.redrive(invoices, [letter.id], item={"number": "one"})
    with pytest.raises(ValueError, match="exactly one id"):
        await world.admin.redrive(invoices, item=items[0])
    assert len(await world.admin.dead_letters(invoices)) == 1
    mended = Invoice(number=1, country="de")
    assert await world.admin.redrive(invoices, [letter.id], item=mended) == 1
    await until(lambda: handled)
    assert handled == [(19, letter.id)]
    assert await world.admin.dead_letters(invoices) == []
    assert [blob async for blob in world.blobs.scan("invoices")] == []
