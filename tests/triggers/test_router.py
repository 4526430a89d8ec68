"""The router: what it subscribes to, and where each event goes."""

import asyncio
import contextlib
import time
from contextvars import ContextVar

import pytest

from tests.triggers.recording import Deployed, trigger, until
from triggers import AsyncEventBus, ConfigurationError, LinkDown, LinkUp, MemoryBus, Unavailable
from triggers.channel import Channel
from triggers.observers import ObserverSet
from triggers.router import TriggerRouter

owner = ContextVar("owner", default="nobody")


@contextlib.asynccontextmanager
async def started(bus, observers=None, on_event=None):
    router = TriggerRouter(bus, observers or ObserverSet(), lambda error: None, on_event)
    router.start()
    try:
        yield router
    finally:
        await router.close()


async def test_a_router_widens_for_a_new_queue_and_reports_the_gap():
    bus, events = MemoryBus(), []
    async with started(bus) as router:
        await router.until_live(30)
        await Channel(bus).send(trigger(payload_size=1))
        router.route("acct", "jobs", events.append)
        await router.until_live(30)
        await Channel(bus).send(trigger(payload_size=2))
        await until(lambda: len(events) == 3)
    assert [type(event) for event in events[:2]] == [LinkDown, LinkUp]
    assert events[2] == trigger(payload_size=2)


async def test_a_router_widens_for_an_observer_added_on_another_thread():
    bus, links, events = MemoryBus(), [], []
    async with started(bus) as router:
        router.route("acct", "jobs", links.append)
        await router.until_live(30)
        await asyncio.to_thread(router.observers.subscribe, events.append, Deployed)
        await router.until_live(10)
        await Channel(bus).send(Deployed(version=1))
        await until(lambda: events)
    assert [type(event) for event in links] == [LinkUp, LinkDown, LinkUp]


async def test_on_event_gets_the_triggers_of_queues_that_have_no_route():
    bus, events = MemoryBus(), []
    async with started(bus, on_event=events.append) as router:
        await router.until_live(30)
        await Channel(bus).send(trigger())
        await until(lambda: len(events) == 2)
    assert events == [LinkUp(), trigger()]


async def test_a_long_pause_counts_as_a_link_up():
    loop, events = asyncio.get_running_loop(), []
    async with started(MemoryBus(), on_event=events.append) as router:
        await router.until_live(30)
        loop.wall_time = lambda: time.time() + 3600
        router.observers.changed.notify()
        await until(lambda: len(events) == 2)
    assert events == [LinkUp(), LinkUp()]


def test_one_outage_is_logged_once(caplog):
    router = TriggerRouter(MemoryBus(), ObserverSet(), pytest.fail)
    router.on_link_down("refused\n")
    router.on_link_down("refused again")
    [line] = caplog.messages
    assert line.endswith("refused\\n")


async def test_waiting_for_a_link_ends_with_the_reason_why_it_is_down():
    class Unreachable(MemoryBus):
        async def subscribe(self, subjects, receiver):
            receiver.on_link_down("no route")
            await asyncio.Future()

    events = []
    async with started(Unreachable(), on_event=events.append) as router:
        await until(lambda: events)
        with pytest.raises(Unavailable, match="no route"):
            await router.until_live(0)


async def test_waiting_for_a_link_raises_the_failure_that_ended_the_subscription():
    class Refusing(MemoryBus):
        async def subscribe(self, subjects, receiver):
            raise ConfigurationError("wrong key")

    async with started(Refusing()) as router:
        with pytest.raises(ConfigurationError, match="wrong key"):
            await router.until_live(30)


async def test_observers_and_routes_see_the_context_of_start_and_never_the_senders():
    bus, observers, observed, routed = MemoryBus(), ObserverSet(), [], []

    def observe(event):
        observed.append(owner.get())
        owner.set("an earlier call")

    observers.subscribe(observe)
    owner.set("start")
    async with started(bus, observers) as router:
        router.route("acct", "jobs", lambda event: routed.append(owner.get()))
        await router.until_live(30)
        owner.set("sender")
        for _ in range(2):
            await Channel(bus).send(trigger())
        await until(lambda: len(observed) == 2)
    assert set(observed) == set(routed) == {"start"}


async def test_each_observer_of_an_event_bus_sees_its_own_subscribers_context():
    seen = {}
    async with AsyncEventBus(MemoryBus()) as bus:
        for name in ("first", "second"):
            owner.set(name)
            await bus.subscribe(lambda event, name=name: seen.update({name: owner.get()}))
        owner.set("sender")
        await bus.publish(trigger())
    assert seen == {"first": "first", "second": "second"}
