"""Every way to publish reaches every subscriber, and subscribers do not affect each other."""

import asyncio
import logging
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel

from listener import Delivery, Listener
from listener.testing import Harness
from pubsub import AsyncAdmin, AsyncPublisher, PublishError, Queue
from pubsub.errors import QueueNotFound
from pubsub.topics import CACHE_TIME, NoSubscribers, SubscribersFailed, Topic
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers._runtime.clock import wall_time
from triggers.errors import ConfigurationError, Unavailable

orders = Topic("orders", int)
billing, mail, stock = SUBSCRIBERS = [orders.subscriber(n) for n in ("billing", "mail", "stock")]


def collect(app, *subscribers, **options):
    """Gives, for each subscriber's name, the id, item and time of each run."""
    runs = defaultdict(list)
    for subscriber in subscribers:

        async def handle(item, delivery: Delivery, name=subscriber.subscriber_name):
            runs[name].append((delivery.id, item, now()))

        app.on(subscriber, **options)(handle)
    return runs


async def serving(world, *subscribers, **options):
    app = world.listener()
    runs = collect(app, *subscribers, **options)
    await world.start(app)
    return runs


def items(runs):
    return sorted(item for _, item, _ in runs)


def fail_puts(world, queue):
    async def tap(operation, args, call):
        if operation == "put" and args[0] == queue.name:
            raise Unavailable("it is down")
        return await call()

    world.tap = tap


@virtual
async def test_an_item_has_one_id_and_one_text_for_all_subscribers(world):
    runs = await serving(world, *SUBSCRIBERS)
    item_id = await world.publisher.publish(orders, 7)
    await world.publisher.publish_many(orders, range(2000))
    await until(lambda: sum(map(len, runs.values())) == 3 * 2001)
    first, *others = [sorted(run[:2] for run in each) for each in runs.values()]
    assert others == [first, first]
    assert (item_id, 7) in first
    assert len(world.made("put")) == 3 * len({id(put[2]) for put in world.made("put")})
    assert [scan[1] for scan in world.made("table-scan")] == ["topics:orders"]


@pytest.mark.parametrize("wait", [30, 3600])
@virtual
async def test_delayed_items_reach_every_subscriber_on_time(world, wait):
    runs, began = await serving(world, billing, mail), now()
    at = datetime.fromtimestamp(wall_time() + wait, UTC)
    await world.publisher.publish(orders, 0, delay=wait)
    await world.publisher.publish(orders, 1, at=at)
    await world.publisher.publish_many(orders, [2], delay=wait)
    await world.publisher.publish_many(orders, [3], at=at)
    await asyncio.sleep(wait + 5)
    assert items(runs["billing"]) == items(runs["mail"]) == [0, 1, 2, 3]
    assert all(time >= began + wait - 0.01 for each in runs.values() for *_, time in each)


@virtual
async def test_a_failing_and_a_stopped_subscriber_do_not_delay_a_healthy_one(world):
    await world.admin.add_subscriber(stock)
    failing = world.listener()

    @failing.on(mail, max_attempts=3)
    async def fail(item):
        raise RuntimeError("no mail today")

    await world.start(failing)
    runs, published = await serving(world, billing), {}
    for n in range(20):
        published[n] = now()
        await world.publisher.publish(orders, n)
        await asyncio.sleep(3)
    assert items(runs["billing"]) == list(range(20))
    assert max(time - published[item] for _, item, time in runs["billing"]) < 0.1
    await asyncio.sleep(600)
    assert items((await serving(world, stock))["stock"]) == list(range(20))
    assert sorted(int(one.body) for one in await world.admin.dead_letters(mail)) == list(range(20))
    dead = {one.name: one.depth.dead_letters for one in await world.admin.subscribers(orders)}
    assert dead == {"billing": 0, "mail": 20, "stock": 0}


@virtual
async def test_failed_puts_name_their_subscriber_and_hold_up_no_other(world):
    runs, calls, began = await serving(world, billing, mail), [], now()
    fail_puts(world, mail)
    for n in range(20):
        calls.append(asyncio.create_task(world.publisher.publish(orders, n)))
        await asyncio.sleep(0.05)
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, SubscribersFailed)
        assert list(error.failed) == ["mail"]
    assert items(runs["billing"]) == list(range(20))
    assert max(time for *_, time in runs["billing"]) < began + 2
    with pytest.raises(PublishError, match=r"1 of its 2 subscribers: 'mail' .*it is down") as many:
        await world.publisher.publish_many(orders, range(20))
    del world.tap
    await world.publisher.publish_many(orders, range(many.value.stored, 20))
    await until(lambda: items(runs["mail"]) == list(range(20)))


@virtual
async def test_a_subscriber_added_during_a_long_publish_many_misses_nothing_once_live(world):
    await world.admin.add_subscriber(billing)
    adding, owed = None, []

    async def source():
        nonlocal adding
        for n in range(300):
            if n == 20:
                adding = asyncio.create_task(world.admin.add_subscriber(mail))
            if adding and adding.done():
                owed.append(n)
            yield n
            await asyncio.sleep(0.1)

    await world.publisher.publish_many(orders, source())
    assert len(world.made("table-scan")) <= 30 / CACHE_TIME + 1
    assert owed
    assert set(owed) <= set(items((await serving(world, mail))["mail"]))


@virtual
async def test_no_subscriber_is_an_error_unless_it_is_allowed(world):
    with pytest.raises(NoSubscribers, match="'orders' has no subscriber"):
        await world.publisher.publish(orders, 1)
    with pytest.raises(PublishError, match="'orders' has no subscriber"):
        await world.publisher.publish_many(orders, [1])
    await world.publisher.publish(Topic("news", int, allow_no_subscribers=True), 1)
    assert not world.made("put")
    await world.admin.add_subscriber(billing, wait=False)
    await world.publisher.publish(orders, 2)
    assert [one.body for one in await world.admin.peek(billing)] == [b"2"]


@virtual
async def test_an_output_waits_for_a_first_subscriber_and_keeps_its_input(world):
    app, inputs, calls = world.listener(), Queue("inputs", int), []

    @app.on(inputs, output=orders, max_attempts=1)
    async def forward(item):
        calls.append(item)
        return item

    await world.start(app)
    await world.publisher.publish(inputs, 5)
    await asyncio.sleep(900)
    runs = await serving(world, billing)
    await world.asleep(app)
    assert calls == items(runs["billing"]) == [5]
    depth = await world.admin.depth(inputs)
    assert (depth.messages, depth.dead_letters) == (0, 0)


@virtual
async def test_each_subscriber_owns_its_copy_of_a_large_item(world):
    files, item = Topic("files", str), "x" * 2_000_000
    first, second = files.subscriber("first"), files.subscriber("second", shards=2)
    await world.admin.add_subscriber(second)
    runs = await serving(world, first)
    await world.publisher.publish(files, item)
    await asyncio.sleep(30)
    assert items(runs["first"]) == [item]
    assert not [blob async for blob in world.blobs.scan(first.name)]
    assert items((await serving(world, second))["second"]) == [item]


class Total(BaseModel):
    cents: int


@virtual
async def test_an_item_that_does_not_fit_a_narrower_type_is_that_subscribers_dead_letter(world):
    events = Topic("events", dict)
    totals = events.subscriber("totals", Total)
    runs = await serving(world, totals, events.subscriber("all"), max_attempts=2)
    await world.publisher.publish_many(events, [{"cents": 5, "by": "me"}, {"by": "you"}])
    await asyncio.sleep(3600)
    assert items(runs["totals"]) == [Total(cents=5)]
    assert len(runs["all"]) == 2
    [letter] = await world.admin.dead_letters(totals)
    assert letter.body == b'{"by":"you"}'


@virtual
async def test_a_listener_reports_its_subscriber_live_and_then_is_idle(world, caplog):
    caplog.set_level(logging.INFO, "wakeq")
    await serving(world, billing)
    await asyncio.sleep(3600)
    assert "Subscriber 'billing' of topic 'orders' is live" in caplog.text
    assert not world.requests


@virtual
async def test_an_admin_lists_adds_and_removes_subscribers(world):
    admin = world.admin
    assert await admin.topics() == []
    assert await admin.add_subscriber(billing, wait=False) >= CACHE_TIME
    assert [one.live for one in await admin.subscribers(orders)] == [False]
    await admin.add_subscriber(mail)
    assert await admin.add_subscriber(orders.subscriber("mail", shards=3), wait=False) == 0
    await world.publisher.publish(orders, 1)
    assert [topic.name for topic in await admin.topics()] == ["orders"]
    listed = [
        (s.name, s.live, s.queue.shards, s.depth.items) for s in await admin.subscribers(orders)
    ]
    assert listed == [("billing", True, 1, 1), ("mail", True, 3, 1)]
    assert await admin.remove_subscriber(billing)
    assert await admin.remove_subscriber(mail, purge=True)
    assert not await admin.remove_subscriber(mail)
    assert [(await admin.depth(one)).items for one in (billing, mail)] == [1, 0]
    assert await admin.topics() == []
    with pytest.raises(NoSubscribers):
        await world.publisher.publish(orders, 2)


@virtual
async def test_no_row_names_a_queue_that_may_not_be_created(world):
    await world.admin.add_subscriber(billing)
    async with AsyncAdmin(**world.settings, create=False) as admin:
        with pytest.raises(QueueNotFound):
            await admin.add_subscriber(mail)
    assert [one.name for one in await world.admin.subscribers(orders)] == ["billing"]


@virtual
async def test_a_queue_with_a_topics_name_is_apart_from_it_and_reads_no_rows(world):
    await world.admin.add_subscriber(billing)
    await world.publisher.publish(Queue("orders", int), 1)
    assert not world.made("table-scan")
    await world.publisher.publish(orders, 2)
    assert [one.body for one in await world.admin.peek(billing)] == [b"2"]


def test_subscribers_queue_names_never_collide_or_change():
    long = "x" * 62
    pairs = [("aaa-b", "c"), ("aaa", "b-c"), ("aaa", "shard"), ("aaa", "b"), ("aaa", "b-poison")]
    pairs += [(long + "a", long), (long + "b", long), (long, long + "a"), ("x" * 39, "b")]
    queues = [Topic(topic).subscriber(name) for topic, name in pairs]
    names = {name for q in queues for name in (q.name, q.poison_name, q.shard_name(1))}
    assert len(names) == 3 * len(pairs)
    assert billing.name == orders.subscriber("Billing").name == "orders-billing-sa4f82e051800"


@virtual
async def test_misuse_is_refused_by_name(world):
    admin = world.admin
    for call in admin.depth, admin.pause, admin.purge, admin.redrive, world.publisher.notify:
        with pytest.raises(TypeError, match="Topic 'orders' holds no items"):
            await call(orders)
    with pytest.raises(TypeError, match="Topic 'orders' holds no items"):
        app = world.listener()
        app.on(orders)(lambda item: None)
        await app.serve()
    with pytest.raises(TypeError, match="cannot have key="):
        orders.subscriber("billing", key=str)
    with pytest.raises(ValueError, match="no subscriber name"):
        orders.subscriber("a/b")


@virtual
async def test_topics_are_refused_with_records_off(world):
    async with AsyncPublisher(**world.settings, records=False) as publisher:
        with pytest.raises(ConfigurationError, match="Topic 'orders' needs records"):
            await publisher.publish(orders, 1)
    for queue, output in (billing, None), (Queue("inputs"), orders):
        app = world.listener(records=False)
        app.on(queue, output=output)(lambda item: None)
        with pytest.raises(ConfigurationError, match="Topic 'orders' needs records"):
            await app.serve()


def test_a_harness_publishes_to_its_apps_subscribers():
    app = Listener()
    runs = collect(app, billing, mail)
    with Harness(app) as harness:
        harness.publish(orders, 1)
        harness.drain()
    assert items(runs["billing"]) == items(runs["mail"]) == [1]


@virtual
async def test_an_output_with_no_subscriber_holds_up_no_shutdown_and_keeps_its_input(world):
    app, inputs = world.listener(), Queue("inputs", int)

    @app.on(inputs, output=orders)
    async def forward(item):
        return item

    await world.publisher.publish(inputs, 5)
    served = world.serve(app)
    await asyncio.sleep(60)
    app.stop()
    await asyncio.wait_for(served, 2)
    runs = await serving(world, billing)
    await world.start(app)
    await until(lambda: items(runs["billing"]) == [5], 120)


@virtual
async def test_restarts_while_an_output_has_no_subscriber_make_no_dead_letter(world):
    inputs = Queue("inputs", int)
    await world.publisher.publish(inputs, 5)

    async def forward(item):
        return item

    for restart in range(13):
        if restart == 12:
            runs = await serving(world, billing)
        app = world.listener()
        app.on(inputs, output=orders, max_attempts=2)(forward)
        served = world.serve(app)
        await asyncio.sleep(120)
        app.stop()
        await served
    assert not await world.admin.dead_letters(inputs)
    assert items(runs["billing"]) == [5]


@virtual
async def test_logs_name_a_subscriber_as_the_command_line_does(world, caplog):
    subscriber, app = Topic("parcels", int).subscriber("billing"), world.listener()

    @app.on(subscriber, max_attempts=2)
    async def fail(item):
        raise OSError("down")

    await world.start(app)
    await world.publisher.publish(subscriber.topic, 1)
    await world.asleep(app)
    about_it = [line for line in caplog.messages if "parcels" in line]
    assert about_it
    assert all("'parcels/billing'" in line and subscriber.name not in line for line in about_it)
