"""Every metric says what really happened."""

import asyncio
import re
from pathlib import Path

import pytest
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from listener import telemetry
from pubsub import AsyncPublisher, Queue
from tests.support.virtual import virtual
from tests.support.waiting import until

DOC = (Path(__file__).parents[2] / "docs" / "telemetry.md").read_text(encoding="utf-8")


@pytest.fixture
def measured(monkeypatch):
    """Gives a queue's metrics by name. A provider set in earnest could never be unset."""
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter", provider.get_meter)
    telemetry._instruments.cache_clear()

    def collect(queue):
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {
            " ".join([metric.name, point.attributes.get("state", "")]).strip(): getattr(
                point, "value", point
            )
            for metric in scope.metrics
            for point in metric.data.data_points
            if point.attributes["messaging.destination.name"] == queue.name
        }

    yield collect
    telemetry._instruments.cache_clear()


@pytest.fixture
def queue(queue_name):
    return Queue(queue_name, int)


def requests_for(world, queue):
    names = [request[1].removeprefix("timers:") for request in world.requests]
    return len([name for name in names if name.startswith(queue.name)])


async def publish_unlisted(world, queue, items, **options):
    async with AsyncPublisher(storage=world.memory, bus=world.bus) as publisher:
        await publisher.publish_many(queue, items, **options)


@virtual
async def test_counters_match_what_happened_and_cost_no_request(world, measured, queue):
    app, outputs = world.listener(), Queue(f"out-{queue.name}", int)

    @app.on(queue, max_attempts=3, output=outputs)
    async def handle(n):
        return 10 // n

    world.serve(app)
    for items in (range(10), range(1, 6)):
        await world.asleep(app)
        await publish_unlisted(world, queue, items)
    await world.asleep(app)
    requests, poison = requests_for(world, queue), Queue(queue.poison_name)
    counted = {
        "wakeq.items.handled": 14,
        "wakeq.items.failed": 3,
        "wakeq.dead_letters": 1,
        "wakeq.leases.lost": 0,
        "wakeq.triggers": 2,
        "wakeq.storage.requests": requests - requests_for(world, poison),
    }
    assert measured(queue).items() >= counted.items()
    assert measured(poison) == {"wakeq.storage.requests": requests_for(world, poison)}
    assert measured(outputs) == {"wakeq.storage.requests": requests_for(world, outputs)}
    await asyncio.sleep(1)
    assert requests_for(world, queue) == requests
    documented = re.findall(r"^\| `(wakeq\.[\w.]+)` \| (?:counter|gauge|histogram)", DOC, re.M)
    assert set(documented) == {name.split()[0] for name in measured(queue)}


@virtual
async def test_counters_add_up_over_listeners_and_outlast_them(world, measured, queue):
    apps = [world.listener(), world.listener()]

    async def slow(n):
        await asyncio.sleep(0.2)

    for app in apps:
        app.on(queue)(slow)
    serving = [world.serve(app) for app in apps]
    await world.asleep(*apps)
    await publish_unlisted(world, queue, range(10))
    await asyncio.sleep(0.1)
    assert measured(queue)["wakeq.triggers"] == 2
    for app in apps:
        app.stop()
    await asyncio.gather(*serving)
    after = measured(queue)
    assert (after["wakeq.items.handled"], after["wakeq.triggers"]) == (10, 2)
    assert "wakeq.link.up" not in after


@virtual
async def test_gauges_follow_the_state_the_workers_and_the_depth(world, measured, queue):
    app = world.listener(workers=lambda depth: 3)
    app.on(queue)(lambda n: None)

    def gauges():
        now = measured(queue)
        states = [name for name in ("asleep", "working", "watching") if now[f"wakeq.state {name}"]]
        return *states, now["wakeq.workers"], now["wakeq.depth.messages"], now["wakeq.link.up"]

    await world.start(app)
    assert gauges() == ("asleep", 0, 0, 1)
    await publish_unlisted(world, queue, [1])
    await until(lambda: app[queue].query_state().handled)
    assert gauges()[:2] == ("working", app[queue].query_state().active_workers)
    assert gauges()[1] > 0
    await publish_unlisted(world, queue, [1, 2], delay=60, pack=False)
    await asyncio.sleep(50)
    assert gauges() == ("watching", 0, 2, 1)
    assert measured(queue)["wakeq.depth.items"] == 2


@virtual
async def test_the_link_gauge_falls_while_the_link_is_down(world, measured, queue):
    app = world.listener()
    app.on(queue)(lambda n: None)
    await world.start(app)
    [subscriber] = world.bus._subscribers.values()
    subscriber.receiver.on_link_down("reset")
    assert measured(queue)["wakeq.link.up"] == 0
    subscriber.receiver.on_link_up()
    assert measured(queue)["wakeq.link.up"] == 1


@virtual
async def test_a_lost_lease_is_counted(world, measured, queue):
    app = world.listener()

    @app.on(queue)
    async def lose(n):
        await world.store.clear(queue.name)

    await publish_unlisted(world, queue, [1])
    await world.start(app)
    assert measured(queue)["wakeq.leases.lost"] == 1


@virtual
async def test_latency_leaves_out_delays_retries_and_time_spent_dead(world, measured, queue):
    app = world.listener()

    @app.on(queue, max_attempts=2)
    async def fail(n):
        raise KeyError

    await publish_unlisted(world, queue, [1], delay=100)
    await asyncio.sleep(107)
    await world.start(app)
    await asyncio.sleep(3600)
    await world.admin.redrive(queue)
    await world.asleep(app)
    latency = measured(queue)["wakeq.latency"]
    assert (latency.count, latency.max) == (2, pytest.approx(7, abs=0.1))
    assert latency.min < 0.1
