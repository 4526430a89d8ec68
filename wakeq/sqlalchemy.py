"""The outbox for SQLAlchemy: publishes items if and only if a transaction commits."""

import contextlib
import functools
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, Protocol, Self, TypeVar, Unpack

try:
    import sqlalchemy as sa
    from sqlalchemy.ext.asyncio import (
        AsyncConnection,
        AsyncEngine,
        AsyncSession,
        async_scoped_session,
    )
    from sqlalchemy.orm import Session, scoped_session
    from sqlalchemy.util import await_only
except ImportError as error:
    raise ImportError("The outbox needs SQLAlchemy: install the extra wakeq[sqlalchemy]") from error

from listener.app import Listener
from pubsub.headers import Headers, HeadersFunction
from pubsub.queue import Queue
from pubsub.settings import Options
from triggers._runtime.clock import Duration
from triggers._runtime.loop_thread import block_on
from wakeq.outbox.core import OutboxCore, reminder_queue_name
from wakeq.outbox.database import PAGE_ROWS, HeldRows, Transaction, one_thread
from wakeq.outbox.rows import ID_LENGTH, Row

__all__ = ["AsyncOutbox", "Outbox", "outbox_table"]

T = TypeVar("T")
R = TypeVar("R")


def outbox_table(metadata: sa.MetaData) -> sa.Table:
    """Declare the outbox's table in `metadata`, where Alembic and `create_all` will find it."""
    return sa.Table(
        "wakeq_outbox",
        metadata,
        sa.Column("id", sa.String(ID_LENGTH), primary_key=True),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("destination", sa.Text, nullable=False),
        sa.Column("pack", sa.LargeBinary(2**32 - 1), nullable=False),
        keep_existing=True,
    )


class _Run(Protocol):
    async def __call__(self, work: Callable[[sa.Connection], R], /) -> R: ...


class _Transaction:
    """The outbox's own statements. `run` executes them without blocking the event loop."""

    def __init__(self, table: sa.Table, run: _Run) -> None:
        self._table, self._id, self._run = table, table.c.id, run

    async def id_range(self) -> tuple[str, str] | None:
        ((first, last),) = await self._fetch(
            sa.select(sa.func.min(self._id), sa.func.max(self._id))
        )
        return None if first is None else (first, last)

    async def lock(self, after: str, last: str) -> list[tuple[str, int]]:
        query = sa.select(self._id, self._table.c.size).where(self._id > after, self._id <= last)
        query = query.order_by(self._id).limit(PAGE_ROWS).with_for_update(skip_locked=True)
        return [(row_id, size) for row_id, size in await self._fetch(query)]

    async def read(self, ids: Sequence[str]) -> list[Row]:
        query = sa.select(*self._table.c[Row._fields]).where(self._id.in_(ids)).order_by(self._id)
        return [Row(*values) for values in await self._fetch(query)]

    async def delete(self, ids: Sequence[str]) -> None:
        statement = self._table.delete().where(self._id.in_(ids))
        await self._run(lambda connection: connection.execute(statement))

    async def _fetch(self, query: sa.Executable) -> Sequence[Any]:
        return await self._run(lambda connection: connection.execute(query).all())


class _Written(HeldRows):
    """The rows that one of the user's transactions has inserted."""

    def __init__(self, transaction: sa.RootTransaction) -> None:
        super().__init__()
        self.transaction = weakref.ref(transaction)


class _BaseOutbox:
    """What the two outboxes share. SQLAlchemy runs this blocking code for async engines too."""

    def __init__(
        self,
        engine: sa.Engine,
        metadata: sa.MetaData | None,
        queue: str | None,
        headers: HeadersFunction | None,
        options: Options,
    ) -> None:
        if isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool):
            raise ValueError(
                "The outbox needs connections of its own to the same database, which "
                f"{type(engine.pool).__name__} cannot give. Keep an SQLite database in a file, "
                "with the default pool"
            )
        self.table = outbox_table(sa.MetaData() if metadata is None else metadata)
        if queue is None:
            database = PurePath(engine.url.database or "").stem
            queue = reminder_queue_name(f"{database} {self.table.schema or ''}")
        self._dialect = dialect = engine.dialect
        self._core = OutboxCore(
            self._begin, queue, blocking=not dialect.is_async, headers=headers, options=options
        )
        self.queue = self._core.queue
        """The queue that tells attached listeners to read the table."""
        self._insert_row = self.table.insert()
        wanted: sa.BindParameter[Any] = sa.bindparam("ids", expanding=True)
        self._select_ids = sa.select(self.table.c.id).where(self.table.c.id.in_(wanted))
        # A `Connection` has no event for after a commit, and a `Session`'s also fires when it has
        # only joined an outer transaction. Every real commit passes through this engine's dialect.
        dialect.do_commit = functools.partial(self._commit, dialect.do_commit)  # type: ignore[method-assign]

    def attach(self, app: Listener) -> None:
        """Have this listener send the rows that a crash or an outage leaves behind."""
        self._core.attach(app)

    def _begin(self) -> contextlib.AbstractAsyncContextManager[Transaction]:
        raise NotImplementedError

    def _inserter(self, target: Session | sa.Connection) -> Callable[[Row], None]:
        """A function that adds a row to `target`'s transaction."""
        if isinstance(target, Session):
            target = target.connection(bind_arguments={"clause": self._insert_row})
        connection = target
        self._check(connection)

        def insert(row: Row) -> None:
            connection.execute(self._insert_row, row._asdict())
            transaction, written = connection.get_transaction(), connection.info.get(self)
            assert transaction
            if not written or written.transaction() is not transaction:
                written = connection.info[self] = _Written(transaction)
            written.add(row)

        return insert

    def _check(self, connection: sa.Connection) -> None:
        if connection.dialect is not self._dialect:
            raise ValueError(
                "This session or connection belongs to another engine than the outbox's. "
                "Make an outbox for each engine"
            )
        if isinstance(connection.get_transaction(), sa.TwoPhaseTransaction):
            raise ValueError("The outbox cannot join a two-phase transaction; use a plain one")
        driver_connection = connection.connection.dbapi_connection
        assert driver_connection
        with contextlib.suppress(NotImplementedError):  # Some dialects cannot tell.
            if self._dialect.detect_autocommit_setting(driver_connection):
                raise ValueError(
                    "This connection is in autocommit mode, so it has no transaction to join. "
                    "Use another isolation_level, or a Publisher"
                )

    def _commit(self, commit: Callable[[Any], None], dbapi_connection: Any) -> None:
        pooled = isinstance(dbapi_connection, sa.PoolProxiedConnection)
        written: _Written | None = dbapi_connection.info.pop(self, None) if pooled else None
        transaction = written.transaction() if written else None
        if not (written and transaction and transaction.is_active):
            return commit(dbapi_connection)
        select = functools.partial(transaction.connection.scalars, self._select_ids)
        try:
            # This also raises in a PostgreSQL transaction that has failed, whose COMMIT would
            # report success and roll back.
            rows = written.surviving(lambda ids: select({"ids": ids}))
            if self._dialect.is_async:
                await_only(self._core.before_commit_async())
            else:
                self._core.before_commit()
        except Exception:
            # SQLAlchemy takes a commit that raised to have ended the transaction.
            if not transaction.connection.invalidated:
                self._dialect.do_rollback(dbapi_connection)
            raise
        return self._core.commit(lambda: commit(dbapi_connection), rows, others=written.overflowed)


class Outbox(_BaseOutbox):
    """Publishes items as part of a transaction on `engine`. Safe to share between threads.

    `metadata` gets the outbox's table. `queue` names the queue that wakes attached listeners; the
    default is made from the database's name. The other arguments are a `Publisher`'s.
    """

    def __init__(
        self,
        engine: sa.Engine,
        *,
        metadata: sa.MetaData | None = None,
        queue: str | None = None,
        headers: HeadersFunction | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(engine, sa.Engine) or engine.dialect.is_async:
            raise TypeError(
                f"Outbox takes a blocking Engine, not this {type(engine).__name__}; "
                "for an AsyncEngine, use AsyncOutbox"
            )
        self._engine = engine
        super().__init__(engine, metadata, queue, headers, options)

    def create_table(self) -> None:
        """Create the table, unless it exists."""
        self.table.create(self._engine, checkfirst=True)

    def publish(
        self,
        session: Session | scoped_session[Any] | sa.Connection,
        queue: Queue[T],
        item: T,
        *,
        delay: Duration = 0,
        headers: Headers | None = None,
    ) -> str:
        """Publish one item if the session's transaction commits. Returns its id."""
        return self._core.write(self._inserter(_blocking(session)), queue, item, delay, headers)

    def publish_many(
        self,
        session: Session | scoped_session[Any] | sa.Connection,
        queue: Queue[T],
        items: Iterable[T],
        *,
        delay: Duration = 0,
        headers: Headers | None = None,
    ) -> int:
        """Publish items, many to a row, if the session's transaction commits. Returns how many."""
        insert = self._inserter(_blocking(session))
        return self._core.write_many(insert, queue, items, delay, headers)

    def close(self) -> None:
        """Finish sending what is committed, then disconnect. This also happens at exit."""
        block_on(self._core.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @contextlib.asynccontextmanager
    async def _begin(self) -> AsyncIterator[Transaction]:
        opened = contextlib.ExitStack()

        @functools.cache
        def connection() -> sa.Connection:
            return opened.enter_context(self._engine.connect())

        async with one_thread(opened.close) as run:
            yield _Transaction(self.table, lambda work: run(lambda: work(connection())))
            await run(lambda: connection().commit())


class AsyncOutbox(_BaseOutbox):
    """`Outbox`, for an `AsyncEngine`. Safe to share between tasks."""

    def __init__(
        self,
        engine: AsyncEngine,
        *,
        metadata: sa.MetaData | None = None,
        queue: str | None = None,
        headers: HeadersFunction | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(engine, AsyncEngine):
            raise TypeError(
                f"AsyncOutbox takes an AsyncEngine, not {type(engine).__name__}; "
                "for a blocking Engine, use Outbox"
            )
        self._engine = engine
        super().__init__(engine.sync_engine, metadata, queue, headers, options)

    async def create_table(self) -> None:
        """Create the table, unless it exists."""
        async with self._engine.begin() as connection:
            await connection.run_sync(self.table.create, checkfirst=True)

    async def publish(
        self,
        session: AsyncSession | async_scoped_session[Any] | AsyncConnection,
        queue: Queue[T],
        item: T,
        *,
        delay: Duration = 0,
        headers: Headers | None = None,
    ) -> str:
        """Publish one item if the session's transaction commits. Returns its id."""

        def write(target: Session | sa.Connection) -> str:
            return self._core.write(self._inserter(target), queue, item, delay, headers)

        return await _async(session).run_sync(write)

    async def publish_many(
        self,
        session: AsyncSession | async_scoped_session[Any] | AsyncConnection,
        queue: Queue[T],
        items: Iterable[T] | AsyncIterable[T],
        *,
        delay: Duration = 0,
        headers: Headers | None = None,
    ) -> int:
        """Publish items, many to a row, if the session's transaction commits. Returns how many."""
        source = _awaiting_each(items) if isinstance(items, AsyncIterable) else items

        def write(target: Session | sa.Connection) -> int:
            return self._core.write_many(self._inserter(target), queue, source, delay, headers)

        return await _async(session).run_sync(write)

    async def close(self) -> None:
        """Finish sending what is committed, then disconnect."""
        await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @contextlib.asynccontextmanager
    async def _begin(self) -> AsyncIterator[Transaction]:
        async with self._engine.begin() as connection:
            yield _Transaction(self.table, connection.run_sync)


def _blocking(session: object) -> Session | sa.Connection:
    session = session() if isinstance(session, scoped_session) else session
    if not isinstance(session, Session | sa.Connection):
        raise TypeError(
            f"the first argument must be a Session or a Connection, not {type(session).__name__}"
        )
    return session


def _async(session: object) -> AsyncSession | AsyncConnection:
    session = session() if isinstance(session, async_scoped_session) else session
    if not isinstance(session, AsyncSession | AsyncConnection):
        raise TypeError(
            "the first argument must be an AsyncSession or an AsyncConnection, "
            f"not {type(session).__name__}"
        )
    return session


def _awaiting_each(items: AsyncIterable[T]) -> Iterator[T]:
    """Lets the blocking code inside `run_sync` read an async source."""
    source = aiter(items)
    with contextlib.suppress(StopAsyncIteration):
        while True:
            yield await_only(anext(source))
