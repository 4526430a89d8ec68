"""Every run of a user's code starts from the context that start-up left."""

import asyncio
import contextlib
from contextvars import ContextVar
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from listener import Delivery, Reject
from listener.fibers import LoopFiber, PoolFiber, ThreadFiber
from pubsub import Queue
from tests.support.virtual import World, virtual
from tests.support.waiting import until

tenant = ContextVar("tenant", default="unset")
jobs, others, results = Queue("jobs", int), Queue("others", int), Queue("results", int)


class Deployed(BaseModel):
    version: int


class Probe:
    """User code that notes the tenant that it finds, and leaves another behind."""

    def __init__(self):
        self.found = []

    def blocking(self, *args):
        self.found.append(tenant.get())
        tenant.set("leaked")

    async def awaiting(self, *args):
        await asyncio.sleep(0)
        self.blocking()

    def generator(self, item):
        yield item
        self.blocking()

    async def async_generator(self, item):
        yield item
        await self.awaiting()

    def returning(self, value):
        self.blocking()
        return value

    def assert_fresh(self, at_least):
        assert len(self.found) >= at_least
        assert set(self.found) == {"start-up"}


def set_tenant():
    tenant.set("start-up")


async def set_tenant_async():
    set_tenant()


def listener_with_tenant(world):
    app = world.listener()
    app.on_startup(set_tenant_async)
    return app


both_kinds = pytest.mark.parametrize("kind", ["blocking", "awaiting"])


@both_kinds
@pytest.mark.parametrize("hook", [set_tenant, set_tenant_async])
@pytest.mark.parametrize("timeout", [None, 60])
@virtual
async def test_a_handler_sees_what_start_up_set_and_not_what_other_items_set(
    world, kind, hook, timeout
):
    app, probe = world.listener(), Probe()
    app.on_startup(hook)
    for queue in (jobs, others):
        app.on(queue, concurrency=2, timeout=timeout)(getattr(probe, kind))
        await world.publisher.publish_many(queue, range(100))
    await world.start(app)
    probe.assert_fresh(200)


@both_kinds
@virtual
async def test_each_batch_starts_from_the_start_up_context(world, kind):
    app, probe = listener_with_tenant(world), Probe()
    app.on_batch(jobs, size=5, concurrency=1)(getattr(probe, kind))
    await world.publisher.publish_many(jobs, range(50))
    await world.start(app)
    probe.assert_fresh(10)


@pytest.mark.parametrize("kind", ["generator", "async_generator"])
@virtual
async def test_each_generator_runs_in_a_fresh_context_to_its_end(world, kind):
    app, probe = listener_with_tenant(world), Probe()
    app.on(jobs, concurrency=1, output=results)(getattr(probe, kind))
    await world.publisher.publish_many(jobs, range(20))
    await world.start(app)
    probe.assert_fresh(20)


@virtual
async def test_a_handler_keeps_its_own_context_while_others_run(world):
    app, kept = listener_with_tenant(world), []

    @app.on(jobs, output=results)
    async def handle(item):
        token = tenant.set(item)
        await asyncio.sleep(1)
        yield item
        kept.append(tenant.get() == item)
        tenant.reset(token)

    await world.publisher.publish_many(jobs, range(20))
    await world.start(app)
    assert kept == [True] * 20
    assert app[jobs].query_state().failed == 0


@both_kinds
@virtual
async def test_a_queue_observer_sees_nothing_that_the_handler_or_another_observer_set(world, kind):
    app, probe = listener_with_tenant(world), Probe()
    app.on(jobs, concurrency=1)(getattr(probe, kind))
    for queue in (jobs, others):
        app[queue].subscribe(getattr(probe, kind))
        app[queue].subscribe(getattr(probe, kind))
        await world.publisher.publish_many(queue, range(50))
    await world.start(app)
    probe.assert_fresh(250)


@both_kinds
@virtual
async def test_a_bus_observer_starts_from_the_start_up_context(world, kind):
    app, probe = listener_with_tenant(world), Probe()
    app.on(jobs)(print)
    app.events.subscribe(getattr(probe, kind), Deployed)
    await world.start(app)
    for version in range(5):
        await world.publisher.broadcast(Deployed(version=version))
    await until(lambda: len(probe.found) == 5)
    probe.assert_fresh(5)


@pytest.mark.parametrize(
    ("make_fiber", "kind"),
    [(PoolFiber, "blocking"), (ThreadFiber, "blocking"), (LoopFiber, "awaiting")],
)
async def test_observers_on_a_fiber_start_from_the_start_up_context(make_fiber, kind):
    async with contextlib.aclosing(make_fiber()) as fiber, World() as world:
        app, probe = listener_with_tenant(world), Probe()
        app[jobs].subscribe(getattr(probe, kind), fiber=fiber)
        app.events.subscribe(getattr(probe, kind), Deployed, fiber=fiber)
        world.serve(app)
        await until(lambda: app[jobs].query_state().link == "up")
        await world.publisher.publish_many(jobs, range(5))
        for version in range(5):
            await world.publisher.broadcast(Deployed(version=version))
        await until(lambda: len(probe.found) == 10)
    probe.assert_fresh(10)


@both_kinds
@pytest.mark.parametrize("role", ["serial_by", "id", "validator"])
@virtual
async def test_a_function_of_the_item_neither_sees_nor_leaves_a_tenant(world, role, kind):
    app, probe, handler_probe = listener_with_tenant(world), Probe(), Probe()
    item_type = Annotated[int, AfterValidator(probe.returning)] if role == "validator" else int
    queue = Queue("jobs", item_type, id=probe.returning if role == "id" else None)

    def blocking(item, delivery: Delivery):
        handler_probe.blocking(delivery.id)

    async def awaiting(item, delivery: Delivery):
        blocking(item, delivery)

    register = app.on(
        queue, concurrency=1, serial_by=probe.returning if role == "serial_by" else None
    )
    register(blocking if kind == "blocking" else awaiting)
    await world.publisher.publish_many(jobs, range(20))
    await world.start(app)
    probe.assert_fresh(20)
    handler_probe.assert_fresh(20)


@virtual
async def test_a_worker_rule_starts_from_the_start_up_context(world):
    app, probe = listener_with_tenant(world), Probe()
    app.on(jobs, workers=lambda depth: probe.returning(1))(probe.awaiting)
    await world.start(app)
    for item in range(3):
        await world.publisher.publish(jobs, item)
        await world.asleep(app)
    probe.assert_fresh(6)


@both_kinds
@pytest.mark.parametrize("hook", ["on_queue_empty", "on_work_detected", "on_dead_letter"])
@virtual
async def test_a_hook_starts_from_the_start_up_context(world, hook, kind):
    app, probe = listener_with_tenant(world), Probe()

    @app.on(jobs)
    async def reject(item):
        tenant.set("leaked")
        raise Reject

    register = getattr(app if hook == "on_dead_letter" else app[jobs], hook)
    register(getattr(probe, kind))
    register(getattr(probe, kind))
    await world.start(app)
    for item in range(2):
        await world.publisher.publish(jobs, item)
        await world.asleep(app)
    probe.assert_fresh(4)


@pytest.mark.parametrize("async_start", [False, True])
@pytest.mark.parametrize("async_end", [False, True])
@virtual
async def test_a_shut_down_hook_can_reset_what_a_start_up_hook_set(world, async_start, async_end):
    app, tokens, found = world.listener(), [], []

    def start():
        tokens.append(tenant.set("start-up"))

    def end():
        found.append(tenant.get())
        tenant.reset(tokens.pop())
        found.append(tenant.get())

    def as_hook(fn, is_async):
        async def awaiting():
            fn()

        return awaiting if is_async else fn

    app.on_startup(as_hook(start, async_start))
    app.on_startup(lambda: found.append(tenant.get()))
    app.on_shutdown(as_hook(end, async_end))
    app.on(jobs)(Probe().awaiting)
    await world.publisher.publish(jobs, 1)
    serving = world.serve(app)
    await world.asleep(app)
    app.stop()
    await serving
    assert found == ["start-up", "start-up", "unset"]
