"""Handlers neither leak database connections nor reuse broken ones."""

import contextlib
import gc
import threading

import pytest
from asgiref.sync import sync_to_async
from django.db import OperationalError, connection

from tests.django_backend.running import serving
from tests.support.waiting import wait_until
from wakeq import Queue
from wakeq.django import get_listener, publish_many

numbers = Queue("numbers", int)


def ask(sql, *values):
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return cursor.fetchone()[0]


def still_open(pids):
    return ask("SELECT count(*) FROM pg_stat_activity WHERE pid = ANY(%s)", list(pids))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_twelve_bursts_never_hold_more_connections_than_one(kind, no_collector):
    app, pids, together = get_listener(), [], threading.Barrier(9)

    def query(number):
        pids.append(ask("SELECT pg_backend_pid()"))
        together.wait(30)
        together.wait(30)

    async def async_query(number):
        await sync_to_async(query)(number)

    app.on(numbers, concurrency=8)(query if kind == "def" else async_query)
    with serving(app):
        for _ in range(12):
            publish_many(numbers, range(8))
            together.wait(30)
            assert still_open(pids) == 8
            together.wait(30)
            wait_until(lambda: not still_open(pids))  # Idle threads end between bursts.
    assert len(set(pids)) == 96


def test_a_connection_is_reused_within_its_age_and_replaced_once_broken():
    app, pids = get_listener(), []

    @app.on(numbers, concurrency=1)
    def query(number):
        pids.append(ask("SELECT pg_backend_pid()"))
        if number == 1:
            with contextlib.suppress(OperationalError):
                ask("SELECT pg_terminate_backend(pg_backend_pid())")

    with serving(app):
        publish_many(numbers, [0, 1, 2])
        wait_until(lambda: len(pids) == 3)
    assert pids[0] == pids[1] != pids[2]
