"""A blocking program that commits an order, and publishes it with or without the outbox."""

import contextlib
import time

import sqlalchemy as sa
from sqlalchemy.orm import Session

from benchmarks.items import items
from pubsub import Publisher
from wakeq.sqlalchemy import Outbox

orders = sa.Table("orders", sa.MetaData(), sa.Column("n", sa.Integer))


@contextlib.asynccontextmanager
async def shop(case, *, url, uses_outbox):
    yield Shop(case.queue, sa.create_engine(url), uses_outbox)


class Shop:
    def __init__(self, queue, engine, uses_outbox):
        self._queue, self._engine = queue, engine
        real_commit = engine.dialect.do_commit

        def commit_and_note(connection):
            real_commit(connection)
            self._commits.append(time.monotonic())

        # The time is taken before the outbox learns of the commit, so all of its work counts.
        self._commits, engine.dialect.do_commit = [], commit_and_note
        self._outbox = Outbox(engine) if uses_outbox else None
        self._publisher = None if uses_outbox else Publisher()
        orders.create(engine)
        if self._outbox:
            self._outbox.create_table()

    def order(self, n):
        """Gives when the transaction began, and when the database had committed it."""
        (item,) = items([n])
        self._commits.clear()
        began = time.monotonic()
        with Session(self._engine) as session, session.begin():
            session.execute(orders.insert(), {"n": n})
            if self._outbox:
                self._outbox.publish(session, self._queue, item)
        if self._publisher:
            self._publisher.publish(self._queue, item)
        return began, self._commits[0]
