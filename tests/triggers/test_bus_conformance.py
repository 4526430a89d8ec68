"""What every bus does. With WAKEQ_TEST_BUS set, Service Bus is that namespace."""

import asyncio
import os
import random
import uuid

import pytest

from tests.triggers.recording import (
    Deployed,
    RecordingObserver,
    RecordingReceiver,
    Scaled,
    connection,
    listening,
    running,
    trigger,
    until,
)
from triggers import AsyncEventBus, MemoryBus
from triggers.bus import MAX_EVENT_BYTES
from triggers.local import LocalBusAddress
from triggers.servicebus import ServiceBusAddress
from triggers.settings import choose_bus


@pytest.fixture(params=["memory", "local", "servicebus"])
def address(request, tmp_path):
    if request.param == "memory":
        return MemoryBus()
    if request.param == "local":
        return LocalBusAddress(tmp_path, "topic")
    if namespace := os.environ.get("WAKEQ_TEST_BUS"):
        return choose_bus(namespace, topic="wakeq-conformance")  # One topic, so none pile up.
    standin = request.getfixturevalue("standin")
    return ServiceBusAddress(standin.connection_string, f"topic-{uuid.uuid4().hex}")


@pytest.fixture
async def sender(address):
    async with connection(address) as bus:
        yield bus


async def test_every_subscriber_gets_every_message_once_and_in_order(address, sender):
    bodies = [b"%d" % number for number in range(20)]
    async with listening(address, ["a/q"]) as first, listening(address, ["a/q"]) as second:
        for body in bodies:
            await sender.send("a/q", body)
        assert (
            await first.until_received(bodies[-1])
            == await second.until_received(bodies[-1])
            == bodies
        )
        assert (first.ups, first.downs) == (1, [])


async def test_a_subscriber_gets_only_its_subjects_and_none_means_all(address, sender):
    subjects = ["a/q", "a/q2", "b/q", "event:It's", "event:Other", "a/last"]
    async with (
        listening(address, ["a/q", "event:It's", "a/last"]) as picky,
        listening(address, None) as greedy,
        listening(address, []) as deaf,
    ):
        for subject in subjects:
            await sender.send(subject, subject.encode())
        assert await picky.until_received(b"a/last") == [b"a/q", b"event:It's", b"a/last"]
        assert await greedy.until_received(b"a/last") == [subject.encode() for subject in subjects]
        assert deaf.bodies == []


async def test_a_message_with_no_subscriber_is_accepted_and_not_kept(address, sender):
    await sender.send("a/q", b"early")
    async with listening(address) as receiver:
        await sender.send("a/q", b"late")
        assert await receiver.until_received(b"late") == [b"late"]


async def test_any_bytes_up_to_the_limit_arrive_unchanged(address, sender):
    bodies = [b"\0", b"\xff\0\0", random.Random(1).randbytes(MAX_EVENT_BYTES), b"end"]
    await sender.open()
    async with listening(address) as receiver:
        for body in bodies:
            await sender.send("a/q", body)
        assert await receiver.until_received(b"end") == bodies


async def test_many_tasks_can_send_on_one_connection(address, sender):
    bodies = [b"%04d" % number * 500 for number in range(30)]
    async with listening(address) as receiver:
        await asyncio.gather(*(sender.send("a/q", body) for body in bodies))
        await until(lambda: len(receiver.bodies) >= len(bodies))
        assert sorted(receiver.bodies) == bodies


async def test_a_message_outlives_its_senders_connection(address):
    async with listening(address) as receiver:
        async with connection(address) as bus:
            await bus.send("a/q", b"parting")
        assert await receiver.until_received(b"parting") == [b"parting"]


async def test_a_connection_gets_its_own_messages_until_it_unsubscribes(sender):
    leaver, stayer = RecordingReceiver(), RecordingReceiver()
    async with running(sender.subscribe(None, stayer)):
        async with running(sender.subscribe(None, leaver)):
            await until(lambda: leaver.ups and stayer.ups)
            await sender.send("a/q", b"both")
            await leaver.until_received(b"both")
        await sender.send("a/q", b"one")
        assert await stayer.until_received(b"one") == [b"both", b"one"]
    assert (leaver.bodies, leaver.ups, leaver.downs) == ([b"both"], 1, [])


async def test_observers_get_the_event_types_that_they_asked_for(address):
    deploys, triggers = RecordingObserver(), RecordingObserver()
    async with AsyncEventBus(address) as observing, AsyncEventBus(address) as publishing:
        await observing.subscribe(deploys, Deployed)
        await observing.subscribe(triggers)
        for event in (Scaled(replicas=2), Deployed(version=7), trigger(payload_size=3)):
            await publishing.publish(event)
        await until(lambda: deploys.events and triggers.events)
    assert (deploys.events, deploys.completions) == ([Deployed(version=7)], 1)
    assert triggers.events == [trigger(payload_size=3)]
