"""What is published for each way in which a transaction can end."""

import asyncio
import contextlib
import os
import sys

import pytest
import sqlalchemy as sa
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from pubsub.stores.embedded import FolderStorage
from tests.pubsub.publishing import packs_in
from tests.support.processes import Processes
from tests.support.waiting import until
from wakeq import Admin, Harness, InvalidItem, Listener, Queue
from wakeq.sqlalchemy import AsyncOutbox, Outbox

numbers = Queue("numbers", int)
only_postgres = pytest.mark.parametrize("url", ["postgresql"], indirect=True)
only_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def outbox(engine, store):
    with Outbox(engine) as made:
        made.create_table()
        yield made


async def stored_in(folder):
    queues, _ = FolderStorage(folder).connect()
    await queues.create(numbers.name)
    packs = await packs_in(queues, numbers.name)
    await queues.close()
    return sorted(int(body) for pack in packs for body in pack.bodies)


@pytest.fixture
def published(outbox, engine, store):
    """Gives what the publishing process sent by itself, and checks that it left no row."""

    def read():
        outbox.close()
        with engine.connect() as connection:
            assert not connection.execute(outbox.table.select()).all()
        return asyncio.run(stored_in(store))

    return read


@pytest.mark.parametrize("kind", ["session", "scoped", "connection"])
def test_only_what_commits_is_published(engine, outbox, published, kind):
    scoped = scoped_session(sessionmaker(engine))
    target = {"session": Session(engine), "scoped": scoped}.get(kind) or engine.connect()
    with contextlib.closing(target):
        outbox.publish(target, numbers, 1)
        target.rollback()
        target.commit()
        outbox.publish(target, numbers, 2)
        assert outbox.publish_many(target, numbers, range(3, 2500)) == 2497
        target.commit()
        outbox.publish(target, numbers, 0)
    assert published() == list(range(2, 2500))


def test_a_rollback_to_a_savepoint_publishes_nothing_of_it(engine, outbox, published):
    with Session(engine) as session, session.begin():
        outbox.publish(session, numbers, 1)
        outer = session.begin_nested()
        with session.begin_nested():
            outbox.publish(session, numbers, 2)
        outer.rollback()
        with session.begin_nested():
            outbox.publish(session, numbers, 3)
        session.execute(sa.text("SAVEPOINT by_hand"))
        outbox.publish(session, numbers, 4)
        session.execute(sa.text("ROLLBACK TO SAVEPOINT by_hand"))
    assert published() == [1, 3]


def test_a_session_inside_an_outer_transaction_waits_for_that(engine, outbox, published):
    with engine.connect() as connection, connection.begin() as outer:
        with Session(connection) as session:
            outbox.publish(session, numbers, 1)
            session.commit()
        outer.rollback()
    assert published() == []


@only_postgres
def test_the_commit_of_a_failed_transaction_raises_and_publishes_nothing(engine, outbox, published):
    with pytest.raises(sa.exc.DBAPIError, match="aborted"), engine.begin() as connection:
        outbox.publish(connection, numbers, 1)
        with contextlib.suppress(sa.exc.DataError):
            connection.execute(sa.text("SELECT 1 / 0"))
    with engine.begin() as connection:
        outbox.publish(connection, numbers, 2)
    assert published() == [2]


@only_postgres
def test_a_commit_that_the_database_refuses_publishes_nothing(engine, outbox, published):
    with pytest.raises(sa.exc.IntegrityError), engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"))
        connection.execute(sa.text("INSERT INTO t VALUES (1), (1)"))
        outbox.publish(connection, numbers, 1)
    assert published() == []


@only_sqlite
def test_bad_input_is_refused_inside_the_transaction(engine, outbox, published):
    with engine.begin() as connection:
        with pytest.raises(InvalidItem, match="'numbers' refused the item"):
            outbox.publish(connection, numbers, "one")
        with pytest.raises(InvalidItem, match="cannot carry headers"):
            outbox.publish(connection, Queue("bare", format="json"), 1, headers={"a": "b"})
        with pytest.raises(InvalidItem, match="only the wakeq format"):
            outbox.publish(connection, Queue("bare", format="json"), "x" * 70_000)
        with pytest.raises(ValueError, match="delay"):
            outbox.publish(connection, numbers, 1, delay=-1)
        with pytest.raises(ValueError, match="cannot keep the order of the key="):
            outbox.publish(connection, Queue("keyed", int, key=str), 1)
        with pytest.raises(TypeError, match="iterable of items"):
            outbox.publish_many(connection, numbers, "12")
        with pytest.raises(InvalidItem, match="refused item 3") as refusal:
            outbox.publish_many(connection, numbers, [1, 2, "three", 4])
    assert refusal.value.stored == 2
    assert published() == [1, 2]


def test_what_has_no_transaction_of_this_engine_is_refused(url, engine, outbox):
    with pytest.raises(TypeError, match="Session or a Connection"):
        outbox.publish(engine, numbers, 1)
    other = sa.create_engine(url, poolclass=sa.NullPool)
    with other.begin() as connection, pytest.raises(ValueError, match="another engine"):
        outbox.publish(connection, numbers, 1)
    autocommit = engine.execution_options(isolation_level="AUTOCOMMIT")
    with autocommit.connect() as connection, pytest.raises(ValueError, match="autocommit"):
        outbox.publish(connection, numbers, 1)


def test_an_engine_that_cannot_serve_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="in a file"):
        Outbox(sa.create_engine("sqlite://"))
    with pytest.raises(TypeError, match="use AsyncOutbox"):
        Outbox(create_async_engine("sqlite+aiosqlite://"))
    with pytest.raises(TypeError, match="use Outbox"):
        AsyncOutbox(sa.create_engine("sqlite://"))


@only_sqlite
def test_many_commits_share_one_reminder(engine, outbox, published, monkeypatch):
    # A slow machine then needs no second one.
    monkeypatch.setattr("wakeq.outbox.relay._COMMIT_TIME", 0)
    for n in range(20):
        with engine.begin() as connection:
            outbox.publish(connection, numbers, n)
    assert published() == list(range(20))
    with Admin() as admin:
        assert admin.depth(outbox.queue).messages == 1
    assert outbox.queue.name == "wakeq-outbox-shop"


def test_alembic_writes_a_migration_that_makes_the_table(engine):
    metadata = sa.MetaData()
    Outbox(engine, metadata=metadata)
    with engine.begin() as connection:
        context = MigrationContext.configure(connection)
        code = render_python_code(produce_migrations(context, metadata).upgrade_ops)
        assert "create_table('wakeq_outbox'" in code
        exec(f"if True:\n    {code}", {"op": Operations(context), "sa": sa})
        assert produce_migrations(context, metadata).upgrade_ops.is_empty()


@pytest.mark.parametrize(
    ("url", "driver"),
    [("sqlite", "aiosqlite"), ("postgresql", "asyncpg"), ("postgresql", "psycopg")],
    indirect=["url"],
)
async def test_async_sessions_and_connections_publish_and_recover(url, driver, store, monkeypatch):
    monkeypatch.setattr("wakeq.outbox.relay._GRACE", 0)
    url = sa.make_url(url)
    engine = create_async_engine(url.set(drivername=f"{url.get_backend_name()}+{driver}"))

    async def source():
        yield 3
        yield 4

    async with AsyncOutbox(engine) as outbox:
        await outbox.create_table()
        async with AsyncSession(engine) as session:
            await outbox.publish(session, numbers, 0)
            await session.rollback()
            await outbox.publish(session, numbers, 1)
            savepoint = await session.begin_nested()
            await outbox.publish(session, numbers, 2)
            await savepoint.rollback()
            await session.commit()
        async with engine.begin() as connection:
            assert await outbox.publish_many(connection, numbers, source()) == 2
    assert await stored_in(store) == [1, 3, 4]

    monkeypatch.setattr("wakeq.outbox.database._MAX_HELD_ROWS", 0)
    async with outbox, engine.begin() as connection:
        await outbox.publish(connection, numbers, 5)
    app, seen = Listener(), []
    app[numbers].subscribe(seen.append)
    outbox.attach(app)
    serving = asyncio.create_task(app.serve())
    await until(lambda: seen == [5])
    app.stop()
    await serving
    await engine.dispose()


@only_sqlite
def test_a_handler_and_a_test_publish_into_the_harness(engine):
    app, outbox, doubled = Listener(), Outbox(engine), Queue("doubled", int)
    outbox.create_table()
    outbox.attach(app)

    @app.on(numbers)
    def double(n: int):
        with engine.begin() as connection:
            outbox.publish(connection, doubled, 2 * n)

    with Harness(app) as harness:
        with engine.begin() as connection:
            outbox.publish(connection, numbers, 21)
        harness.drain()
        assert harness.outputs(doubled) == [42]


def publish_around_a_fork(url):
    engine = sa.create_engine(url)
    outbox = Outbox(engine)
    with engine.begin() as connection:
        outbox.publish(connection, numbers, 1)
    child = os.fork()
    if not child:
        engine.dispose(close=False)
    with engine.begin() as connection:
        outbox.publish(connection, numbers, 2 if child else 3)
    sys.exit(os.waitpid(child, 0)[1] if child else 0)


@only_postgres
def test_a_forked_child_sends_only_its_own_rows_and_both_finish_at_exit(url, published, tmp_path):
    with Processes(tmp_path) as processes:
        assert not processes.start(publish_around_a_fork, url=url).succeed().log
    assert published() == [1, 2, 3]
