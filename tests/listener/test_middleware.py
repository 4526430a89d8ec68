"""Middleware, headers, `Defer` and `Delivery.stopping`."""

import asyncio
import contextvars
import dataclasses
import pickle
import threading
import time
from contextlib import asynccontextmanager, contextmanager

import pytest

from tests.support.virtual import now, virtual
from tests.support.waiting import until
from wakeq import ConfigurationError, Defer, Delivery, Harness, Listener, Queue, Reject, Retry

jobs, results = Queue("jobs", int), Queue("results", int)
request_id = contextvars.ContextVar("request_id", default=None)


def as_kind(kind, fn):
    async def awaiting(item):
        await asyncio.sleep(0)
        return fn(item)

    return awaiting if kind == "async def" else fn


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("kind", ["def", "async def"])
@virtual
async def test_middleware_wraps_the_handler_in_order_on_its_own_thread(world, kind, timeout):
    app, events = world.listener(), []

    def note(what):
        events.append((what, request_id.get(), threading.get_ident()))

    def named(name):
        @contextmanager
        def middleware(call):
            request_id.set(call.headers["request_id"])
            note(f"enter {name}")
            yield
            note(f"leave {name}")

        return middleware

    app.middleware(named("first"))
    app.on(jobs, timeout=timeout, middleware=[named("own")])(as_kind(kind, note))
    app.middleware(named("second"))
    await world.publisher.publish(jobs, 7, headers={"request_id": "r1"})
    await world.start(app)
    whats, ids, threads = zip(*events, strict=True)
    names = ["first", "second", "own"]
    assert list(whats) == [*(f"enter {n}" for n in names), 7, *(f"leave {n}" for n in names[::-1])]
    assert set(ids) == {"r1"}
    assert len(set(threads)) == 1


@pytest.mark.parametrize(
    ("error", "attempts"), [(Retry(), [1, 2]), (Defer(5), [1, 1]), (Reject(), [1]), (None, [1])]
)
@virtual
async def test_middleware_sees_the_exception_and_may_replace_or_swallow_it(world, error, attempts):
    app, seen = world.listener(), []

    @app.middleware
    @asynccontextmanager
    async def translate(call):
        seen.append(call.deliveries[0].attempt)
        try:
            yield
        except KeyError:
            if error:
                raise error from None

    @app.on(jobs)
    async def handle(item):
        if len(seen) == 1:
            raise KeyError

    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert seen == attempts
    assert len(await world.admin.dead_letters(jobs)) == isinstance(error, Reject)


@pytest.mark.parametrize("kind", ["def", "async def"])
@virtual
async def test_middleware_sees_a_timeout_even_if_the_handler_returns_later(world, kind):
    app, seen = world.listener(), []

    @app.middleware
    @contextmanager
    def transaction(call):
        try:
            yield
        except TimeoutError:
            seen.append("rolled back")
            raise

    def blocking(item, delivery: Delivery):
        while not delivery.stopping:
            time.sleep(0.005)

    async def awaiting(item):
        await asyncio.sleep(60)

    app.on(jobs, timeout=0.1, max_attempts=1)(blocking if kind == "def" else awaiting)
    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert seen == ["rolled back"]
    assert "timeout" in (await world.admin.dead_letters(jobs))[0].reason


@virtual
async def test_a_batchs_call_has_its_items_and_the_headers_that_they_share(world):
    app, calls = world.listener(), []

    @app.middleware
    @contextmanager
    def record(call):
        own = [delivery.headers["n"] for delivery in call.deliveries]
        calls.append((call.queue, list(call.items), own, call.headers))
        yield

    app.on_batch(jobs, size=2)(lambda items: None)
    for n in (1, 2):
        await world.publisher.publish(jobs, n, headers={"tenant": "a", "n": str(n)})
    await world.start(app)
    assert calls == [(jobs, [1, 2], ["1", "2"], {"tenant": "a"})]


@virtual
async def test_middleware_wraps_a_queues_observers_too(world):
    app, seen = world.listener(), []

    @app.middleware
    @contextmanager
    def bind(call):
        request_id.set("bound")
        yield

    app[jobs].subscribe(lambda item: seen.append(request_id.get()))
    await world.publisher.publish(jobs, 1)
    await world.start(app)
    assert seen == ["bound"]


@virtual
async def test_async_middleware_round_a_def_handler_is_refused_before_any_read(world):
    app = world.listener()

    @app.middleware
    @asynccontextmanager
    async def session(call):
        yield

    app.on(jobs)(print)
    with pytest.raises(ConfigurationError, match=r"session is async.*'jobs'"):
        await app.serve()
    assert world.requests == []


def test_a_generator_without_its_decorator_is_refused_with_the_fix():
    def forgetful(call):
        yield

    with pytest.raises(TypeError, match=r"@contextlib\.contextmanager"):
        Listener().middleware(forgetful)
    with pytest.raises(TypeError, match="must be a list"):
        Listener().on(jobs, middleware=contextmanager(forgetful))


@virtual
async def test_headers_survive_packs_retries_dead_letters_and_redrives_and_reach_outputs(world):
    app, seen, mended = world.listener(), [], []

    @app.on(jobs, output=results, max_attempts=2)
    async def handle(item, delivery: Delivery):
        seen.append((item, delivery.headers))
        if item == 3 and not mended:
            raise Retry
        return item

    await asyncio.gather(
        *(world.publisher.publish(jobs, n, headers={"n": str(n)}) for n in range(20))
    )
    await world.start(app)
    assert (await world.admin.dead_letters(jobs))[0].headers == {"n": "3"}
    mended.append(True)
    await world.admin.redrive(jobs)
    await world.asleep(app)
    assert len(seen) == 22
    assert all(headers == {"n": str(item)} for item, headers in seen)
    outputs = await world.admin.peek(results, 100)
    assert {int(o.body): o.headers for o in outputs} == {n: {"n": str(n)} for n in range(20)}


def test_a_delivery_is_plain_data_with_read_only_headers():
    app, deliveries = Listener(), []

    @app.on(jobs)
    def handle(item, delivery: Delivery):
        deliveries.append(delivery)

    with Harness(app) as harness:
        harness.publish(jobs, 1, headers={"a": "b"})
        harness.drain()
        harness.publish(jobs, 2)
        harness.drain()
    first, second = deliveries
    assert pickle.loads(pickle.dumps(first)) == first
    assert dataclasses.asdict(first)["headers"] == {"a": "b"}
    assert second.headers == {}
    with pytest.raises(TypeError, match="read-only"):
        first.headers["a"] = "c"


@pytest.mark.parametrize("format", ["wakeq", "json"])
@virtual
async def test_deferring_costs_no_attempt_however_often(world, format):
    app, queue, runs = world.listener(), Queue("jobs", int, format=format), []

    @app.on(queue, max_attempts=1)
    async def handle(item, delivery: Delivery):
        runs.append((now(), delivery.attempt))
        if len(runs) < 10:
            raise Defer(20)

    await world.publisher.publish(queue, 1)
    await world.start(app)
    assert [attempt for _, attempt in runs] == [1] * 10
    assert runs[-1][0] - runs[0][0] == pytest.approx(9 * 20, abs=9)
    state = app[queue].query_state()
    assert (state.handled, state.failed, state.dead_letters) == (1, 0, 0)


@pytest.mark.parametrize("cause", ["stop", "lost lease", "retire"])
@virtual
async def test_stopping_turns_true_when_the_run_should_wind_up(world, cause):
    app, deliveries = world.listener(), []

    @app.on(jobs, lease=5)
    async def handle(item, delivery: Delivery):
        deliveries.append(delivery)
        await asyncio.sleep(20)

    await world.publisher.publish(jobs, 1)
    serving = world.serve(app)
    await until(lambda: deliveries)
    await asyncio.sleep(3)
    assert not deliveries[0].stopping
    if cause == "lost lease":
        await world.store.clear("jobs")
    else:
        getattr(app, cause)()
    await asyncio.sleep(3)
    assert deliveries[0].stopping == (cause != "retire")
    app.stop()
    await serving
