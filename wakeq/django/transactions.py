"""Publishes through the outbox while a transaction is open, and directly otherwise."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, TypeVar

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Max, Min, QuerySet

from pubsub.headers import Headers
from pubsub.queue import Queue
from triggers._runtime.clock import Duration
from triggers._runtime.loop_thread import running_loop
from wakeq.django.project import Project, get_listener, get_project
from wakeq.outbox.core import OutboxCore, reminder_queue_name
from wakeq.outbox.database import PAGE_ROWS, HeldRows, RunBlocking, Transaction, one_thread
from wakeq.outbox.rows import Row

if TYPE_CHECKING:
    from wakeq.django.models import OutboxRow

T = TypeVar("T")
R = TypeVar("R")

NOT_INSTALLED = 'Add "wakeq.django" to INSTALLED_APPS, and run `manage.py migrate`'


def publish(
    queue: Queue[T],
    item: T,
    *,
    delay: Duration = 0,
    headers: Headers | None = None,
    using: str | None = None,
) -> str:
    """Publish one item to a queue or a topic; in a transaction, only if that commits. Gives its id.

    `using` names the database whose transaction counts, where several may be open.
    """
    if outbox := current_outbox(using):
        return outbox.core.write(outbox.insert, queue, item, delay, headers)
    return get_listener().publisher.publish(queue, item, delay=delay, headers=headers)


def publish_many(
    queue: Queue[T],
    items: Iterable[T],
    *,
    delay: Duration = 0,
    headers: Headers | None = None,
    using: str | None = None,
) -> int:
    """`publish`, for many items. Gives how many."""
    if outbox := current_outbox(using):
        return outbox.core.write_many(outbox.insert, queue, items, delay, headers)
    return get_listener().publisher.publish_many(queue, items, delay=delay, headers=headers)


def current_outbox(using: str | None) -> "Outbox | None":
    """The outbox of a database that this thread has a transaction on, the default one first."""
    candidates = [connections[using]] if using else connections.all(initialized_only=True)
    aliases = [each.alias for each in candidates if each.connection and not each.autocommit]
    if not aliases:
        return None
    if usable := list(filter(has_outbox, aliases)):
        return outbox_for(DEFAULT_DB_ALIAS if DEFAULT_DB_ALIAS in usable else usable[0])
    raise ImproperlyConfigured(
        f"A transaction is open on the database {aliases[0]!r}, which has no outbox. Let your "
        "router migrate the app 'wakeq' there, or name the database whose transactions count: "
        "using= for publish, and the option 'database' for tasks"
    )


def find_row(row_id: str, using: str | None) -> Row | None:
    """A row that is not sent yet, and is either committed or in this thread's transaction."""
    if apps.is_installed("wakeq.django"):
        for alias in filter(has_outbox, [using] if using else connections):
            if row := _rows(alias).filter(id=row_id).first():
                return _as_row(row)
    return None


def has_outbox(alias: str) -> bool:
    """A replica, which Django's settings mark as a test mirror, has only a copy of another's."""
    database = connections.settings[alias]
    if database["ENGINE"] == "django.db.backends.dummy" or database["TEST"]["MIRROR"]:
        return False
    return router.allow_migrate_model(alias, _model())


_outboxes: weakref.WeakKeyDictionary[Project, dict[str, "Outbox"]] = weakref.WeakKeyDictionary()


def outbox_for(alias: str) -> "Outbox":
    project = get_project()
    made = _outboxes.setdefault(project, {})
    return made.get(alias) or made.setdefault(alias, Outbox(alias, project))


class Outbox:
    """One database's outbox. Safe to share between threads."""

    def __init__(self, alias: str, project: Project) -> None:
        self._alias = alias
        database = PurePath(connections.settings[alias]["NAME"] or "").stem
        self.core = OutboxCore(
            self._begin,
            project.outbox_queues.get(alias) or reminder_queue_name(f"{alias} {database}"),
            blocking=True,
            headers=None,
            options=project.listener.describe().arguments,
        )

    def insert(self, row: Row) -> None:
        """Add a row to this thread's transaction."""
        _rows(self._alias).create(**row._asdict())
        connection = connections[self._alias]
        hook = vars(connection).get("_wakeq_commit_hook") or _CommitHook(connection)
        hook.core = self.core
        hook.written.add(row)

    @contextlib.asynccontextmanager
    async def _begin(self) -> AsyncIterator[Transaction]:
        connection = connections.create_connection(self._alias)
        connection.inc_thread_sharing()

        def on_connection(work: Callable[[], R]) -> R:
            with _outside_event_loop():
                connections[self._alias] = connection  # The thread may be new since the last step.
                return work()

        async with one_thread(lambda: on_connection(connection.close)) as run:
            yield _Transaction(connection, lambda work: run(lambda: on_connection(work)))
            await run(lambda: on_connection(connection.commit))


class _CommitHook:
    """Wraps one connection's commits.

    `on_commit` would not do. It cannot act before a commit, it is skipped once an earlier callback
    has raised, and it runs after the COMMIT of a failed PostgreSQL transaction, which rolls back.
    """

    core: OutboxCore

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._alias, self.written = connection.alias, HeldRows()
        vars(connection).update(
            _wakeq_commit_hook=self,
            commit=functools.partial(self._commit, connection.commit),
            rollback=functools.partial(self._rollback, connection.rollback),
        )

    def _commit(self, commit: Callable[[], None]) -> None:
        written, self.written = self.written, HeldRows()
        if not written.rows:
            return commit()
        stored = _rows(self._alias).values_list("id", flat=True)
        rows = written.surviving(lambda ids: stored.filter(id__in=ids))
        self.core.before_commit()
        return self.core.commit(commit, rows, others=written.overflowed)

    def _rollback(self, rollback: Callable[[], None]) -> None:
        rollback()
        self.written = HeldRows()


class _Transaction:
    """The outbox's own statements. `run` executes them without blocking the event loop."""

    def __init__(self, connection: BaseDatabaseWrapper, run: RunBlocking) -> None:
        self._connection, self._run = connection, run
        self._rows = _rows(connection.alias).order_by("id")

    async def id_range(self) -> tuple[str, str] | None:
        ends = await self._run(lambda: self._rows.aggregate(first=Min("id"), last=Max("id")))
        return None if ends["first"] is None else (ends["first"], ends["last"])

    async def lock(self, after: str, last: str) -> list[tuple[str, int]]:
        def select() -> list[tuple[str, int]]:
            rows = self._rows.filter(id__gt=after, id__lte=last)
            # Without row locks, a transaction would only hold up the application's own writes.
            if self._connection.features.has_select_for_update_skip_locked:
                self._connection.set_autocommit(False)
                rows = rows.select_for_update(skip_locked=True)
            return list(rows.values_list("id", "size")[:PAGE_ROWS])

        return await self._run(select)

    async def read(self, ids: Sequence[str]) -> list[Row]:
        rows = await self._run(lambda: list(self._rows.filter(id__in=ids)))
        return list(map(_as_row, rows))

    async def delete(self, ids: Sequence[str]) -> None:
        await self._run(self._rows.filter(id__in=ids).delete)


def _model() -> "type[OutboxRow]":
    """Models cannot be imported while Django is still loading applications, such as this one."""
    if not apps.is_installed("wakeq.django"):
        raise ImproperlyConfigured(f"wakeq has no outbox to join transactions. {NOT_INSTALLED}")
    return apps.get_model("wakeq", "OutboxRow")


def _as_row(row: "OutboxRow") -> Row:
    return Row(row.id, row.size, row.destination, bytes(row.pack))


def _rows(alias: str) -> "QuerySet[OutboxRow]":
    return _model().objects.using(alias)


@contextlib.contextmanager
def _outside_event_loop() -> Iterator[None]:
    """At exit no thread may start, so the loop's own does the work, which Django would refuse."""
    loop = running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
