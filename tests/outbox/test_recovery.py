"""Reminders, outages and recovery, on virtual time."""

import asyncio
import contextlib

import pytest
import sqlalchemy as sa
from opentelemetry import trace

from pubsub.wire import Pack
from tests.pubsub.publishing import items_in, slow_puts, triggers_of
from tests.support.virtual import now, virtual
from tests.support.waiting import until
from triggers.errors import Unavailable
from wakeq import Delivery, Queue
from wakeq.outbox import database, relay
from wakeq.outbox.core import OutboxCore
from wakeq.outbox.rows import Row, write_row
from wakeq.sqlalchemy import _Transaction, outbox_table

numbers = Queue("numbers", int)
only_postgres = pytest.mark.parametrize("url", ["postgresql"], indirect=True)
only_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


class Shop:
    """Outboxes on a real database, whose statements take no virtual time."""

    def __init__(self, world, engine):
        self.world, self.engine, self.table = world, engine, outbox_table(sa.MetaData())
        self.table.create(engine)
        self.transactions, self.down, self.deliveries, self.items = 0, False, [], []

    @contextlib.asynccontextmanager
    async def begin(self):
        self.transactions += 1
        if self.down:
            raise ConnectionError("the database is down")
        with self.engine.begin() as connection:

            async def run(work):
                return work(connection)

            yield _Transaction(self.table, run)

    def outbox(self, headers=None):
        made = OutboxCore(
            self.begin, "reminders", blocking=False, headers=headers, options=self.world.settings
        )
        self.world.push_async_callback(made.close)
        return made

    def listener(self, *, handles=True, **options):
        app = self.world.listener(**options)
        self.outbox().attach(app)

        async def handle(n: int, delivery: Delivery):
            self.items.append(n)
            self.deliveries.append(delivery)

        if handles:
            app.on(numbers)(handle)
        return app

    def insert(self, *rows):
        with self.engine.begin() as connection:
            connection.execute(self.table.insert(), [row._asdict() for row in rows])

    def rows(self):
        with self.engine.connect() as connection:
            return connection.scalars(sa.select(self.table.c.id)).all()

    async def commit(self, outbox, item, *, queue=numbers, dies=False, delay=0, headers=None):
        rows = []
        item_id = outbox.write(rows.append, queue, item, delay, headers)
        await outbox.before_commit_async()
        self.insert(*rows)
        if not dies:
            outbox.after_commit(rows, others=False)
        return item_id

    def leave(self, items):
        """Rows that no reminder covers."""
        self.insert(*(write_row(numbers, Pack([f"i{n}"], 0, [b"%d" % n])) for n in items))


@virtual
async def test_a_row_left_by_a_crash_arrives_unchanged_and_then_all_is_idle(world, engine):
    shop = Shop(world, engine)
    await world.start(app := shop.listener())
    outbox, began = shop.outbox(lambda: {"a": "own", "b": "own"}), now()
    item_id = await shop.commit(outbox, 7, dies=True, headers={"b": "given"})
    await until(lambda: shop.items)
    assert now() - began < 20
    assert (shop.items, shop.deliveries[0].id) == ([7], item_id)
    assert shop.deliveries[0].headers == {"a": "own", "b": "given"}
    await world.asleep(app)
    before = len(world.requests), shop.transactions
    await asyncio.sleep(3600)
    assert (len(world.requests), shop.transactions) == before
    assert not shop.rows()


@only_sqlite
@pytest.mark.parametrize("delay", [40, 600])
@virtual
async def test_a_recovered_item_keeps_its_trace_and_is_never_early(
    world, engine, delay, monkeypatch
):
    monkeypatch.setattr("pubsub.tracing.is_on", lambda: True)
    shop = Shop(world, engine)
    await world.start(shop.listener())
    began = now()
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(0xABC, 1, False))):
        await shop.commit(shop.outbox(), 7, dies=True, delay=delay)
    await until(lambda: shop.items, delay + 30)
    assert now() - began >= delay
    assert f"{0xABC:032x}" in shop.deliveries[0].headers["traceparent"]


@virtual
async def test_a_listener_recovers_for_queues_that_it_never_declared(world, engine):
    shop, text, large = Shop(world, engine), Queue("text", str, format="text"), Queue("large", str)
    await world.start(shop.listener(handles=False))
    await shop.commit(shop.outbox(), "two\nlines", queue=text, dies=True)
    await shop.commit(shop.outbox(), "x" * 2_000_000, queue=large, dies=True)
    await asyncio.sleep(20)
    assert [message.text for message in await world.store.peek("text", 32)] == ["two\nlines"]
    app = world.listener()
    app[large].subscribe(shop.items.append)
    await world.start(app)
    assert shop.items == ["x" * 2_000_000]


@only_sqlite
@virtual
async def test_a_stream_of_commits_needs_few_reminders_and_repeats_nothing(world, engine):
    shop = Shop(world, engine)
    await world.start(app := shop.listener())
    slow_puts(world, 0.3)
    outbox = shop.outbox()
    for n in range(150):
        await shop.commit(outbox, n)
        await asyncio.sleep(0.2)
    await world.asleep(app)
    assert sorted(shop.items) == list(range(150))
    assert len([put for put in world.made("put") if put[1] == "reminders"]) <= 7


@only_sqlite
@pytest.mark.parametrize("broken", ["storage", "bus"])
@virtual
async def test_an_outage_delays_only_its_first_commit_and_loses_nothing(
    world, engine, broken, monkeypatch
):
    monkeypatch.setattr(database, "_MAX_HELD_ROWS", 5)
    shop = Shop(world, engine)
    await world.start(shop.listener())
    ends, outbox, waits = now() + 100, shop.outbox(), []

    def fault(*_):
        return Unavailable("down") if now() < ends else None

    slow_puts(world, 0, fault) if broken == "storage" else triggers_of(world, fault)
    for n in range(30):
        began = now()
        await shop.commit(outbox, n)
        waits.append(now() - began)
        await asyncio.sleep(3)
        assert len(outbox._relay()._held.rows) <= 5
    assert waits == pytest.approx([relay._REMINDER_TIMEOUT] + [0] * 29)
    await until(lambda: set(shop.items) == set(range(30)) and not shop.rows(), 60)


@only_sqlite
@pytest.mark.parametrize("when", ["start", "start with no bus", "next reminder"])
@virtual
async def test_a_row_that_no_reminder_covers_is_found_later(world, engine, when):
    shop = Shop(world, engine)
    app = shop.listener(**{"bus": "none"} if "no bus" in when else {})
    if when == "next reminder":
        await world.start(app)
        shop.leave([1])
        await shop.commit(shop.outbox(), 2)
    else:
        shop.leave([1])
        world.serve(app)
    await until(lambda: 1 in shop.items and not shop.rows())


@only_postgres
@virtual
async def test_two_listeners_share_a_backlog_a_page_at_a_time(world, engine, monkeypatch):
    shop, pages, read = Shop(world, engine), [], _Transaction.read

    async def noting(self, ids):
        rows = await read(self, ids)
        pages.append(sum(row.size for row in rows))
        return rows

    monkeypatch.setattr(_Transaction, "read", noting)
    monkeypatch.setattr(relay, "_PAGE_BYTES", 20_000)
    shop.leave(range(2000))
    slow_puts(world, 0.1)
    await world.start(shop.listener(handles=False), shop.listener(handles=False))
    assert sorted(await items_in(world.store, numbers)) == list(range(2000))
    assert max(pages) < 20_200


@only_postgres
@virtual
async def test_rows_locked_by_a_listener_that_then_dies_are_not_forgotten(world, engine):
    shop = Shop(world, engine)
    shop.leave([1])
    async with shop.begin() as other:
        await other.lock("", "g")
        world.serve(shop.listener())
        await asyncio.sleep(40)
        assert not shop.items
    await until(lambda: shop.items == [1])


@only_sqlite
@virtual
async def test_a_reminder_outlasts_an_outage_of_the_database(world, engine):
    shop = Shop(world, engine)
    await world.start(shop.listener())
    await shop.commit(shop.outbox(), 1, dies=True)
    shop.down = True
    await asyncio.sleep(900)
    shop.down = False
    await until(lambda: shop.items == [1])


@only_sqlite
@virtual
async def test_a_first_format_row_opens_and_an_unreadable_one_is_kept(world, engine, caplog):
    shop = Shop(world, engine)
    destination = '{"queue":"numbers","shards":1,"format":"wakeq"}'
    pack = b'{"format":1,"ids":["a","b"],"enqueued":1.5,"delay":0,"typed":true,"headers":{}}\n1\n2'
    shop.insert(Row("0", 1, '{"other":"kind"}', pack), Row("1", 1, destination, pack))
    world.serve(shop.listener())
    await until(lambda: sorted(shop.items) == [1, 2])
    assert shop.rows() == ["0"]
    assert "needs a later wakeq" in caplog.text
