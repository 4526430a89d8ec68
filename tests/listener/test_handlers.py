"""The shapes that handlers, batch handlers and observers take."""

import asyncio
import functools
import threading

import pytest

from listener import Delivery, Listener, Reject
from listener.fibers import ThreadFiber
from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until

jobs = Queue("jobs", int)
calls = []


def delivery_first(delivery: Delivery, item):
    calls.append((item, delivery.attempt))


def by_keyword(item, *, about: "Delivery"):
    calls.append((item, about.attempt))


def optional(item, unused=0, delivery: "Delivery | None" = None):
    calls.append((item, delivery.attempt))


async def positional(item, delivery: Delivery, /):
    calls.append((item, delivery.attempt))


@functools.wraps(positional)
def decorated(*args):
    return positional(*args)


class Callable:
    async def __call__(self, item, delivery: Delivery):
        calls.append((item, delivery.attempt))


@pytest.mark.parametrize(
    "handler",
    [delivery_first, by_keyword, optional, positional, decorated, Callable(), Callable().__call__],
)
@virtual
async def test_any_callable_gets_its_item_and_delivery(world, handler):
    calls.clear()
    app = world.listener()
    assert app.on(jobs)(handler) is handler
    await world.publisher.publish(jobs, 7)
    await world.start(app)
    assert calls == [(7, 1)]


def yields(item):
    yield item


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: app.on(jobs)(lambda: None), "must take the item"),
        (lambda app: app.on(jobs)(lambda a, b: None), "annotated as Delivery"),
        (lambda app: app.on(jobs)(yields), "needs output="),
        (lambda app: app.on("jobs"), "expected a Queue"),
        (lambda app: app.on(jobs, output="out"), "output must be a Queue"),
        (lambda app: app.on(jobs, serial_by="account"), "serial_by must be a function"),
        (lambda app: app.on(jobs, concurency=3), "concurency"),
        (lambda app: app.on(jobs, concurrency=0), "concurrency must be"),
        (lambda app: app.on(jobs, lease=0.2), "lease must be"),
        (lambda app: app.on(jobs, timeout="5"), "timeout must be seconds"),
        (lambda app: app.on(jobs, workers=4), "set concurrency"),
        (lambda app: app.on_batch(jobs, size=0), "size must be"),
        (lambda app: [app.on(jobs)(print) for _ in "12"], "already has the handler"),
        (lambda app: Listener(batch_size=33), "from 1 to 32"),
        (lambda app: Listener(min_interval=3, max_interval=1), "max_interval"),
        (lambda app: Listener(storge="x"), "storge"),
    ],
)
def test_a_wrong_declaration_names_its_fault(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare(Listener())


@virtual
async def test_a_hidden_generator_is_a_failure_not_a_silent_success(world):
    app = world.listener()
    app.on(jobs, max_attempts=1)(lambda item: yields(item))
    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert "output=" in (await world.admin.dead_letters(jobs))[0].reason


@virtual
async def test_batches_fill_to_their_size_and_the_rest_follows_after_max_wait(world):
    app, batches = world.listener(), []

    @app.on_batch(jobs, size=400, max_wait=2)
    async def handle(items, deliveries: list[Delivery]):
        assert len({delivery.id for delivery in deliveries}) == len(items)
        batches.append((items, now()))

    await world.start(app)
    began = now()
    await world.publisher.publish_many(jobs, range(2100))
    await world.asleep(app)
    assert [len(items) for items, _ in batches] == [400] * 5 + [100]
    assert [item for items, _ in batches for item in items] == list(range(2100))
    assert batches[-1][1] - began == pytest.approx(2, abs=0.1)


@virtual
async def test_single_messages_share_a_batch(world):
    app, batches = world.listener(), []
    app.on_batch(jobs, size=100)(batches.append)
    await world.publisher.publish_many(jobs, range(300), pack=False)
    await world.start(app)
    assert [len(batch) for batch in batches] == [100] * 3


@virtual
async def test_a_failing_batch_is_narrowed_to_its_culprits(world):
    app, done = world.listener(), []

    @app.on_batch(jobs, max_attempts=2)
    def handle(items):
        given = list(items)
        items.clear()
        if 17 in given:
            raise ValueError
        if 600 in given:
            raise Reject
        done.extend(given)

    await world.publisher.publish_many(Queue("jobs"), [*range(1000), "invalid"])
    await world.start(app)
    assert sorted(done) == [n for n in range(1000) if n not in (17, 600)]
    letters = await world.admin.dead_letters(jobs)
    assert {x.body: x.attempts for x in letters} == {b"17": 2, b"600": 1, b'"invalid"': 0}


class Recorder:
    def __init__(self, fail_first=False):
        self.heard, self._fail = [], fail_first

    def on_next(self, item):
        self.heard.append(item)
        if self._fail and len(self.heard) == 1:
            raise ValueError

    def on_error(self, error):
        self.heard.append(type(error))

    def on_completed(self):
        self.heard.append("completed")


class AsyncRecorder(Recorder):
    async def on_next(self, item):
        super().on_next(item)


@pytest.mark.parametrize("second", [Recorder, AsyncRecorder])
@virtual
async def test_an_item_is_settled_only_when_every_observer_has_returned(world, second):
    app, failing, sound = world.listener(), Recorder(fail_first=True), second()
    app[jobs].subscribe(failing)
    app[jobs].subscribe(sound)
    await world.publisher.publish(jobs, 1)
    serving = world.serve(app)
    await world.asleep(app)
    app.stop()
    await serving
    assert failing.heard == [1, ValueError, 1, "completed"]
    assert sound.heard == [1, 1, "completed"]


@virtual
async def test_items_wait_while_a_queue_has_no_observer(world):
    app, first, second = world.listener(), [], []
    subscription = app[jobs].subscribe(first.append)
    await world.start(app)
    subscription.dispose()
    await world.publisher.publish(jobs, 1)
    await asyncio.sleep(600)
    assert not world.made("lease")
    app[jobs].subscribe(second.append)
    await world.asleep(app)
    assert (first, second) == ([], [1])


@virtual
async def test_a_queue_can_be_observed_after_the_listener_has_started(world):
    app, late, seen = world.listener(), Queue("late", int), []
    app.on(jobs)(print)
    await world.start(app)
    app[late].subscribe(seen.append)
    await world.asleep(app)
    await world.publisher.publish(late, 3)
    await until(lambda: seen == [3])


@virtual
async def test_observers_run_beside_a_handler_and_on_their_own_fiber(world):
    app, handled, threads = world.listener(), [], []
    app.on(jobs)(handled.append)
    with ThreadFiber(name="mine") as fiber:
        app[jobs].subscribe(lambda _: threads.append(threading.current_thread().name), fiber=fiber)
        await world.publisher.publish_many(jobs, range(50))
        await world.start(app)
    assert sorted(handled) == list(range(50))
    assert threads == ["mine"] * 50


@virtual
async def test_the_bus_can_be_observed_on_the_listeners_subscription(world):
    app, events = world.listener(), []
    app.on(jobs)(lambda item: None)
    app.events.subscribe(events.append)
    await world.start(app)
    await world.publisher.publish_many(Queue("other", int), range(3))
    await until(lambda: events)
    assert (events[0].queue_name, events[0].payload_size) == ("other", 3)
