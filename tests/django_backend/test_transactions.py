"""What is published in a transaction is sent if, and only if, that commits."""

import os
import signal

import django
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import DatabaseError, connections, transaction
from django.tasks import default_task_backend
from django.test import override_settings

from pubsub.topics import Topic
from tests.django_backend.running import serving
from tests.support.processes import record
from tests.support.waiting import wait_until
from wakeq import Admin, InvalidItem, Queue
from wakeq.django import get_listener, get_worker, publish, publish_many
from wakeq.django.transactions import outbox_for

numbers = Queue("numbers", int)
each_database = pytest.mark.parametrize("alias", ["default", "other"])


def rows(alias):
    from wakeq.django.models import OutboxRow

    return OutboxRow.objects.using(alias).count()


@pytest.fixture
def arrived():
    """Gives every number that has been published so far."""
    app, seen = get_listener(), []
    app.on(numbers, concurrency=1)(lambda number: seen.append(number))
    for alias in connections:
        outbox_for(alias).core.attach(app)

    def everything():
        wait_until(lambda: not any(map(rows, connections)))
        publish(numbers, -1)
        wait_until(lambda: -1 in seen)
        return sorted(seen)[1:]

    with serving(app):
        yield everything


@each_database
def test_only_what_commits_is_sent(alias, arrived):
    with transaction.atomic(alias):
        publish(numbers, 1)
        transaction.set_rollback(True, alias)
    with transaction.atomic(alias):
        publish(numbers, 2)
        with pytest.raises(KeyError), transaction.atomic(alias):
            publish(numbers, 3)
            raise KeyError
        savepoint = connections[alias].savepoint()
        publish(numbers, 4)
        transaction.savepoint_rollback(savepoint, alias)
        with transaction.atomic(alias):
            assert publish_many(numbers, [5, 6]) == 2
        assert rows(alias) == 2
    assert arrived() == [2, 5, 6]


def test_a_failed_transaction_sends_nothing_though_its_error_was_swallowed(arrived):
    with pytest.raises(DatabaseError), transaction.atomic():
        publish(numbers, 1)
        with pytest.raises(DatabaseError), connections["default"].cursor() as cursor:
            cursor.execute("SELECT 1/0")
    assert arrived() == []


def test_a_commit_callback_that_raises_holds_nothing_back(arrived):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        publish(numbers, 1)
    assert arrived() == [1]


def test_transactions_that_are_managed_by_hand_count_too(arrived):
    transaction.set_autocommit(False)
    try:
        publish(numbers, 1)
        transaction.rollback()
        publish(numbers, 2)
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    assert arrived() == [2]


def test_the_default_database_counts_unless_another_is_named(arrived):
    with transaction.atomic("other"):
        with transaction.atomic():
            publish(numbers, 1)
            publish(numbers, 2, using="other")
            transaction.set_rollback(True)
        publish(numbers, 3, using="default")
        assert (rows("default"), rows("other")) == (0, 1)
    assert arrived() == [2, 3]


class OnlyDefault:
    def allow_migrate(self, alias, app_label, **hints):
        return alias == "default"


def test_a_transaction_on_a_database_without_an_outbox_is_refused():
    with (
        override_settings(DATABASE_ROUTERS=[OnlyDefault()]),
        transaction.atomic("other"),
        pytest.raises(ImproperlyConfigured, match="'other', which has no outbox"),
    ):
        publish(numbers, 1)


def test_a_bad_item_is_refused_inside_the_transaction(arrived):
    with transaction.atomic():
        with pytest.raises(InvalidItem):
            publish(numbers, "one")
        publish(numbers, 2)
    assert arrived() == [2]


def test_a_topic_reaches_each_subscriber():
    app, orders, seen = get_listener(), Topic("orders", int), []
    app.on(orders.subscriber("billing"))(lambda number: seen.append(("billing", number)))
    app.on(orders.subscriber("shipping"))(lambda number: seen.append(("shipping", number)))
    outbox_for("default").core.attach(app)
    with serving(app):
        with Admin() as admin:
            wait_until(lambda: len(admin.subscribers(orders)) == 2)
        with transaction.atomic():
            publish(orders, 7)
        wait_until(lambda: len(seen) == 2 and not rows("default"))
    assert sorted(seen) == [("billing", 7), ("shipping", 7)]


def commit_and_end(alias, die, task=False):
    django.setup()
    from tests.django_backend.shop.tasks import echo

    if die:
        outbox_for(alias).core.after_commit = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    with transaction.atomic(alias):
        record("id", echo.enqueue(1).id if task else publish(numbers, 1))


@each_database
def test_a_worker_sends_what_a_killed_process_committed(alias, processes, request):
    assert processes.start(commit_and_end, alias=alias, die=True).wait() == -signal.SIGKILL
    assert rows(alias) == 1
    assert request.getfixturevalue("arrived")() == [1]


def test_a_task_outlives_the_process_that_committed_it(processes):
    child = processes.start(commit_and_end, alias="default", die=True, task=True)
    assert child.wait() == -signal.SIGKILL
    result = default_task_backend.get_result(*child.records("id"))
    assert result.status == "READY"
    with serving(get_worker()):
        wait_until(lambda: result.refresh() or (result.is_finished and not rows("default")))
    assert (result.return_value, result.attempts) == ([[1], {}], 1)


def test_a_process_that_exits_at_once_still_sends_and_clears_its_rows(processes, request):
    assert processes.start(commit_and_end, alias="default", die=False).succeed().log == ""
    assert rows("default") == 0
    assert request.getfixturevalue("arrived")() == [1]


def test_the_migration_matches_the_model(capsys):
    call_command("makemigrations", "wakeq", check=True, dry_run=True)
    assert "No changes" in capsys.readouterr().out
