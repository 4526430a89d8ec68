"""Observers, the audience that feeds them, and the reception that feeds it."""

import asyncio
import concurrent.futures
import threading
import time

import pytest

from listener.fibers import LoopFiber, PoolFiber, StubFiber, ThreadFiber
from tests.triggers.recording import Deployed, Diary, Scaled, running, trigger, until
from triggers import LinkDown, LinkUp, MemoryBus, Throttled, Unavailable, audience, channel
from triggers._runtime.backoff import Backoff
from triggers.audience import ObserverSet
from triggers.channel import Channel, Reception

EVENTS = [Deployed(version=number) for number in range(5)]


async def play(observer, **options):
    crowd = ObserverSet()
    crowd.subscribe(observer, Deployed, **options)
    for event in EVENTS:
        crowd.deliver(event)
    await crowd.finish(patience=30)


async def test_functions_and_objects_blocking_or_async_all_observe():
    plain, awaited, diary = [], [], Diary()

    async def note(event):
        await asyncio.sleep(0)
        awaited.append(event)

    for observer in (plain.append, note, diary):
        await play(observer)
    assert plain == awaited == diary.events == EVENTS
    assert diary.completions == 1


@pytest.mark.parametrize(
    "error",
    [
        ValueError,
        StopIteration,
        SystemExit,
        asyncio.CancelledError,
        concurrent.futures.CancelledError,
    ],
)
@pytest.mark.parametrize("fiber", [None, LoopFiber])
@pytest.mark.parametrize("style", ["def", "async def"])
async def test_an_observer_that_raises_anything_is_told_and_goes_on(error, fiber, style):
    class Failing(Diary):
        def on_next(self, event):
            raise error

    class AsyncFailing(Diary):
        async def on_next(self, event):
            raise error

    observer = Failing() if style == "def" else AsyncFailing()
    await play(observer, fiber=fiber and fiber())
    assert (len(observer.errors), observer.completions) == (len(EVENTS), 1)


async def test_a_stuck_or_failing_observer_holds_up_no_other():
    class Hopeless:
        on_next = on_error = on_completed = staticmethod(lambda *args: 1 / 0)

    crowd, diary, gate = ObserverSet(), Diary(), threading.Event()
    for observer in (lambda event: gate.wait(), Hopeless(), diary):
        crowd.subscribe(observer, Deployed)
    for event in EVENTS:
        crowd.deliver(event)
    await until(lambda: diary.events == EVENTS)
    gate.set()
    await crowd.finish()
    assert diary.completions == 1


async def test_a_disposed_observer_hears_no_more():
    crowd, diary = ObserverSet(), Diary()
    with crowd.subscribe(diary, Deployed) as subscription:
        crowd.deliver(EVENTS[0])
        await until(lambda: diary.events)
    subscription.dispose()
    crowd.deliver(EVENTS[1])
    await crowd.finish()
    assert (diary.events, diary.completions, crowd.types()) == (EVENTS[:1], 0, [])


async def test_an_observer_far_behind_misses_events_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(audience, "MAX_UNREAD_EVENTS", 2)
    diary = Diary()
    await play(diary)
    assert diary.events == EVENTS[:2]
    assert len(caplog.messages) == 1


async def test_an_observer_runs_on_the_fiber_of_its_choice():
    threads = []
    with ThreadFiber(name="chosen") as fiber:
        await play(lambda event: threads.append(threading.current_thread().name), fiber=fiber)
    assert threads == ["chosen"] * len(EVENTS)


@pytest.mark.parametrize("kind", [PoolFiber, StubFiber])
async def test_an_async_observer_on_a_fiber_that_cannot_await_is_told_so(kind):
    class Async(Diary):
        async def on_next(self, event): ...

    observer, fiber = Async(), kind()
    async with running(play(observer, fiber=fiber)) as playing:
        await until(lambda: getattr(fiber, "run_pending", int)() or playing.done())
    assert len(observer.errors) == len(EVENTS)
    assert "must be a LoopFiber" in str(observer.errors[0])


@pytest.mark.parametrize(
    ("args", "options", "advice"),
    [
        ((42,), {}, "on_next"),
        ((Deployed, Scaled), {}, "is a class"),
        ((print, dict), {}, "pydantic model"),
        ((print,), {"fiber": "main"}, "listener.fibers"),
    ],
)
def test_a_wrong_subscription_says_what_is_wrong(args, options, advice):
    with pytest.raises(TypeError, match=advice):
        ObserverSet().subscribe(*args, **options)


async def test_a_reception_widens_for_a_new_queue_and_reports_the_gap():
    bus, subjects, heard = MemoryBus(), [], []
    reception = Reception(bus, ObserverSet(), lambda: subjects, heard.append)
    async with running(reception.run()):
        await until(reception.is_current)
        await Channel(bus).send(trigger(payload_size=1))
        subjects.append("acct/jobs")
        assert not reception.is_current()
        reception.refresh()
        await until(reception.is_current)
        await Channel(bus).send(trigger(payload_size=2))
        await until(lambda: len(heard) == 4)
    assert [type(event) for event in heard[:3]] == [LinkUp, LinkDown, LinkUp]
    assert heard[3] == trigger(payload_size=2)


async def test_a_long_pause_counts_as_a_link_up():
    loop, heard = asyncio.get_running_loop(), []
    reception = Reception(MemoryBus(), ObserverSet(), sink=heard.append)
    async with running(reception.run()):
        await until(reception.is_current)
        loop.wall_time = lambda: time.time() + 3600
        reception.refresh()
        await until(lambda: len(heard) == 2)
    assert heard == [LinkUp(), LinkUp()]


def test_one_outage_is_logged_once(caplog):
    reception = Reception(MemoryBus(), ObserverSet())
    reception.on_link_down("refused\n")
    reception.on_link_down("refused again")
    [line] = caplog.messages
    assert line.endswith("refused\\n")


async def test_a_channel_resends_only_as_often_as_it_is_told(monkeypatch):
    class Busy(MemoryBus):
        attempts = 0

        async def send(self, subject, body):
            self.attempts += 1
            if self.attempts < 5:
                raise Throttled("busy")

    monkeypatch.setattr(channel, "RESEND", Backoff(0, 0))
    bus = Busy()
    with pytest.raises(Unavailable):
        await Channel(bus).send(trigger(), attempts=2)
    await Channel(bus).send(trigger(), attempts=9)
    assert bus.attempts == 5
