"""How events reach observers, and how a channel resends them."""

import asyncio
import concurrent.futures
import threading

import pytest

from listener.fibers import LoopFiber, PoolFiber, StubFiber, ThreadFiber
from tests.triggers.recording import Deployed, RecordingObserver, Scaled, running, trigger, until
from triggers import MemoryBus, Throttled, Unavailable, channel, observers
from triggers._runtime.backoff import Backoff
from triggers.channel import Channel
from triggers.observers import ObserverSet

EVENTS = [Deployed(version=number) for number in range(5)]


async def play(observer, **options):
    observer_set = ObserverSet()
    observer_set.subscribe(observer, Deployed, **options)
    for event in EVENTS:
        observer_set.deliver(event)
    await observer_set.finish(timeout=30)


async def test_functions_and_objects_blocking_or_async_all_observe():
    plain, awaited, recorder = [], [], RecordingObserver()

    async def note(event):
        await asyncio.sleep(0)
        awaited.append(event)

    for observer in (plain.append, note, recorder):
        await play(observer)
    assert plain == awaited == recorder.events == EVENTS
    assert recorder.completions == 1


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
    class Failing(RecordingObserver):
        def on_next(self, event):
            raise error

    class AsyncFailing(RecordingObserver):
        async def on_next(self, event):
            raise error

    observer = Failing() if style == "def" else AsyncFailing()
    await play(observer, fiber=fiber and fiber())
    assert (len(observer.errors), observer.completions) == (len(EVENTS), 1)


async def test_a_stuck_or_failing_observer_holds_up_no_other():
    class Hopeless:
        on_next = on_error = on_completed = staticmethod(lambda *args: 1 / 0)

    observer_set, recorder, gate = ObserverSet(), RecordingObserver(), threading.Event()
    for observer in (lambda event: gate.wait(), Hopeless(), recorder):
        observer_set.subscribe(observer, Deployed)
    for event in EVENTS:
        observer_set.deliver(event)
    await until(lambda: recorder.events == EVENTS)
    gate.set()
    await observer_set.finish()
    assert recorder.completions == 1


async def test_a_disposed_observer_gets_no_more_events():
    observer_set, recorder = ObserverSet(), RecordingObserver()
    with observer_set.subscribe(recorder, Deployed) as subscription:
        observer_set.deliver(EVENTS[0])
        await until(lambda: recorder.events)
    subscription.dispose()
    observer_set.deliver(EVENTS[1])
    await observer_set.finish()
    assert (recorder.events, recorder.completions, observer_set.types()) == (EVENTS[:1], 0, [])


async def test_an_observer_far_behind_misses_events_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(observers, "MAX_UNREAD_EVENTS", 2)
    recorder = RecordingObserver()
    await play(recorder)
    assert recorder.events == EVENTS[:2]
    assert len(caplog.messages) == 1


async def test_an_observer_runs_on_the_fiber_of_its_choice():
    threads = []
    with ThreadFiber(name="chosen") as fiber:
        await play(lambda event: threads.append(threading.current_thread().name), fiber=fiber)
    assert threads == ["chosen"] * len(EVENTS)


@pytest.mark.parametrize("kind", [PoolFiber, StubFiber])
async def test_an_async_observer_on_a_fiber_that_cannot_await_is_told_so(kind):
    class Async(RecordingObserver):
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
