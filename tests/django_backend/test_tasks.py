"""The contract of `django.tasks`."""

import sys
from datetime import UTC, datetime, timedelta

import pytest
from django.core.checks import run_checks
from django.db import transaction
from django.tasks import TaskResultStatus as Status
from django.tasks import default_task_backend, signals, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import override_settings

from pubsub.errors import BlobNotFound, JobCancelled, JobFailed
from pubsub.jobs.store import item_blob
from tests.django_backend.running import serving
from tests.support.waiting import wait_until
from wakeq import AsyncPublisher, Harness
from wakeq.django import Backend, get_listener, get_worker, queue_for
from wakeq.django.messages import TaskMessage, parse_result_id


@pytest.fixture
def tasks():
    from tests.django_backend.shop import tasks

    return tasks


@pytest.fixture
def harness():
    with Harness(get_worker(), raise_errors=False) as running:
        yield running


@pytest.fixture
def heard():
    """Each signal's name, with the status that it carried."""
    events = []

    def receiver(signal, sender, task_result, **kwargs):
        events.append((names[signal], task_result.status, sender))

    names = {getattr(signals, f"task_{n}"): n for n in ("enqueued", "started", "finished")}
    for signal in names:
        signal.connect(receiver)
    yield events
    for signal in names:
        signal.disconnect(receiver)


def drained(harness, result):
    harness.drain()
    result.refresh()
    return result


def finished(result):
    wait_until(lambda: result.refresh() or result.is_finished)
    return result


@pytest.mark.parametrize("atomic", [False, True])
def test_a_result_goes_from_ready_to_successful(env, atomic, tasks, heard):
    enqueue = transaction.atomic(tasks.echo.enqueue) if atomic else tasks.echo.enqueue
    with serving(get_worker()) as app:
        first = enqueue((1, 2), names={3: "x"})
        assert (first.status, first.attempts, len(first.id) < 64) == (Status.READY, 0, True)
        result = finished(tasks.echo.get_result(first.id))
        assert app.publisher.job(queue_for("default"), first.id).status().state == "done"
    assert result.return_value == [[[1, 2]], {"names": {"3": "x"}}]
    assert (result.args, result.kwargs) == (first.args, first.kwargs) == tuple(result.return_value)
    assert (result.task, result.backend, result.attempts) == (tasks.echo, "default", 1)
    assert abs(result.enqueued_at - first.enqueued_at) < timedelta(seconds=5)
    assert result.started_at == result.last_attempted_at <= result.finished_at
    assert sorted(heard) == [
        ("enqueued", Status.READY, Backend),
        ("finished", Status.SUCCESSFUL, Backend),
        ("started", Status.RUNNING, Backend),
    ]


def test_a_task_in_a_transaction_has_a_result_at_once_and_none_after_a_rollback(tasks):
    with transaction.atomic():
        result = tasks.echo.enqueue(1)
        assert tasks.echo.get_result(result.id).args == [1]
        transaction.set_rollback(True)
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_an_error_fails_the_task_at_once_and_a_redrive_runs_it_again(harness, tasks, heard, caplog):
    result = drained(harness, tasks.divide.enqueue(1, 0))
    (error,) = result.errors
    assert (result.status, error.exception_class) == (Status.FAILED, ZeroDivisionError)
    assert "a / b" in error.traceback and result.finished_at
    assert [status for name, status, _ in heard if name == "finished"] == [Status.FAILED]
    assert any(r.name == "django.tasks" and r.exc_info for r in caplog.records)
    assert [letter.id for letter in harness.dead_letters(queue_for("default"))] == [result.id]
    harness.redrive(queue_for("default"))
    assert drained(harness, result).attempts == 2


@pytest.mark.parametrize(("name", "kind"), [("unstorable", TypeError), ("leave", RuntimeError)])
def test_a_bad_value_or_an_exit_fails_the_task(harness, tasks, name, kind):
    result = drained(harness, getattr(tasks, name).enqueue())
    assert [error.exception_class for error in result.errors] == [kind]


def test_errors_are_retried_where_the_options_ask(harness, tasks, heard):
    result = drained(harness, tasks.divide.using(backend="patient").enqueue(1, 0))
    assert (result.status, result.attempts, len(result.errors)) == (Status.FAILED, 3, 3)
    assert [name for name, *_ in heard] == ["enqueued", *["started"] * 3, "finished"]


def test_a_task_may_retry_or_defer_itself(harness, tasks):
    result = tasks.puts_itself_back.enqueue()
    harness.advance(1)
    result.refresh()
    assert (result.status, len(result.errors)) == (Status.READY, 1)
    assert (drained(harness, result).return_value, len(result.errors)) == (3, 1)


def test_a_task_that_times_out_fails_and_is_announced(tasks, heard, tmp_path):
    with serving(get_worker()):
        try:
            result = finished(tasks.waits_for.using(backend="hasty").enqueue(str(tmp_path / "go")))
            wait_until(lambda: ("finished", Status.FAILED, Backend) in heard)
        finally:
            (tmp_path / "go").touch()
        wait_until(lambda: not (tmp_path / "go").exists())
    (error,) = result.errors
    assert error.exception_class is JobFailed and "timeout" in error.traceback
    assert [status for name, status, _ in heard if name == "finished"] == [Status.FAILED]


def test_a_cancelled_job_is_a_failed_task(harness, tasks):
    result = tasks.echo.using(run_after=datetime.now(UTC) + timedelta(hours=1)).enqueue()
    get_listener().publisher.job(queue_for("default"), result.id).cancel()
    assert drained(harness, result).errors[0].exception_class is JobCancelled
    assert (result.status, result.attempts) == (Status.FAILED, 0)


def test_a_task_is_given_its_context(harness, tasks):
    result = drained(harness, tasks.about_itself.enqueue())
    assert result.return_value == [result.id, 1, "RUNNING", "RUNNING"]


async def test_async_tasks_and_calls(tasks):
    result = await tasks.vendor.aenqueue()
    await get_worker().serve(until_empty=True)
    assert (await tasks.vendor.aget_result(result.id)).return_value == "postgresql"


@pytest.mark.parametrize("atomic", [False, True])
def test_run_after_may_be_months_away(harness, tasks, atomic):
    when = datetime.now(UTC) + timedelta(days=90)
    enqueue = tasks.echo.using(run_after=when).enqueue
    result = (transaction.atomic(enqueue) if atomic else enqueue)()
    harness.advance(timedelta(days=89))
    waiting = tasks.echo.get_result(result.id)
    assert (waiting.status, waiting.task.run_after) == (Status.READY, when)
    harness.advance(timedelta(days=2))
    assert tasks.echo.get_result(result.id).started_at >= when


@override_settings(USE_TZ=False)
def test_times_are_naive_without_time_zones(harness, tasks):
    when = datetime.now() + timedelta(hours=1)
    result = drained(harness, tasks.echo.using(run_after=when).enqueue())
    assert when <= result.started_at < when + timedelta(minutes=1)


@pytest.mark.parametrize("atomic", [False, True])
def test_large_arguments_and_results_arrive_whole(tasks, atomic):
    text = "".join(f"{number}\n" for number in range(300_000))
    enqueue = transaction.atomic(tasks.echo.enqueue) if atomic else tasks.echo.enqueue
    with serving(get_worker()):
        result = finished(tasks.echo.get_result(enqueue(text).id))
    assert result.args == result.return_value[0] == [text]


async def test_large_arguments_are_cleared_out_with_their_result(tasks):
    result = await tasks.echo.aenqueue("x" * 20_000)
    await get_worker().serve(until_empty=True)
    queue, submission = parse_result_id(result.id)
    async with AsyncPublisher() as publisher:
        store, _ = publisher._jobs(queue)
        name = store._blob_name(result.id, item_blob(submission))
        assert b"x" * 20_000 in await store.connection.blobs.get(name)
        head, _ = await store.read_head(result.id)
        await store.clear(head)
        with pytest.raises(BlobNotFound):
            await store.connection.blobs.get(name)


def test_queues_with_similar_names_stay_apart(harness, tasks):
    names = ["default", "E_mail", "e.mail", "e-mail", "", "x-poison", "x-shard-1", "é", "x" * 99]
    made = {queue_for(name, alias).name for name in names for alias in ("default", "patient")}
    assert len(made) == 2 * len(names) and "django-default" in made
    assert all(name.startswith("django-") and len(name) <= 40 for name in made)
    result = drained(harness, tasks.echo.using(queue_name="E_mail").enqueue())
    assert tasks.echo.get_result(result.id).task.queue_name == "E_mail"
    assert (result.status, harness.outputs(queue_for("e.mail"))) == (Status.SUCCESSFUL, [])


def test_what_the_backend_cannot_do_is_refused(tasks):
    for changes in {"priority": 1}, {"queue_name": "unlisted"}:
        with pytest.raises(InvalidTask):
            tasks.echo.using(**changes)
    with pytest.raises(TypeError):
        tasks.echo.enqueue(object())


def test_wrong_ids_find_nothing(harness, tasks):
    real = tasks.echo.enqueue().id
    unused = "A" * 22
    for id in "", 7, "123", f"django-x-shard-1.{unused}", f"django--.{unused}", real[:-22] + unused:
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(id)
    with pytest.raises(TaskResultDoesNotExist):
        task_backends["patient"].get_result(real)
    with pytest.raises(TaskResultMismatch):
        tasks.divide.get_result(real)


def test_only_declared_tasks_run(harness, tasks, tmp_path):
    queue, trace = queue_for("default"), tmp_path / "called"
    for name in f"{tasks.__name__}.plain_function", "os.mkdir", "this.s":
        message = TaskMessage(
            id=name, task=name, queue_name="default", args=[str(trace)], kwargs={}
        )
        harness.publish(queue, message)
    elsewhere = drained(harness, tasks.declared_elsewhere.using(backend="default").enqueue())
    assert elsewhere.return_value == "ran"
    assert ["has no task" in letter.reason for letter in harness.dead_letters(queue)] == [True] * 3
    assert not trace.exists() and "this" not in sys.modules


def with_backend(**more):
    return {"TASKS": {"default": {"BACKEND": "wakeq.django.Backend", **more}}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"INSTALLED_APPS": []}, {"wakeq.E001"}),
        (with_backend(OPTIONS={"concurency": 1}), {"wakeq.E002"}),
        (with_backend(OPTIONS={"database": "missing"}), {"wakeq.E002"}),
        ({"WAKEQ": {"storge": "."}}, {"wakeq.E002"}),
        ({"WAKEQ": {"records": False}}, {"wakeq.E003"}),
        ({"WAKEQ": {"storage": "nonsense"}}, {"wakeq.W001"}),
        (with_backend(QUEUES=[]), {"wakeq.W002"}),
    ],
)
def test_system_checks_name_what_is_wrong(changes, expected):
    with override_settings(**changes):
        assert {problem.id for problem in run_checks()} == expected
