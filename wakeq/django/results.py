"""Turns what a job has recorded into Django's `TaskResult`."""

import dataclasses
from datetime import UTC, datetime
from typing import Any, TypeAlias

from django.conf import settings
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import DEFAULT_TASK_PRIORITY, TaskError

from pubsub.errors import JobCancelled, JobFailed
from pubsub.jobs.details import Details
from pubsub.jobs.state import Head
from wakeq.django.declared import AnyTask
from wakeq.django.messages import TaskMessage

AnyResult: TypeAlias = "TaskResult[..., Any]"


def as_enqueued(declared: AnyTask, message: TaskMessage, backend: str) -> AnyTask:
    return dataclasses.replace(
        declared,
        backend=backend,
        priority=DEFAULT_TASK_PRIORITY,
        queue_name=message.queue_name,
        run_after=_time(message.run_after),
    )


def task_result(
    task: AnyTask,
    message: TaskMessage,
    details: Details,
    status: TaskResultStatus = TaskResultStatus.READY,
    finished: float | None = None,
    value: object = None,
) -> AnyResult:
    result: AnyResult = TaskResult(
        task=task,
        id=message.id,
        status=status,
        enqueued_at=_time(details.enqueued),
        started_at=_time(details.first_started),
        last_attempted_at=_time(details.last_started),
        finished_at=_time(finished and max(finished, details.last_started or 0)),
        args=message.args,
        kwargs=message.kwargs,
        backend=task.backend,
        errors=[TaskError(exception_class_path=k, traceback=t) for k, t in details.errors],
        worker_ids=list(details.workers),
    )
    object.__setattr__(result, "_return_value", value)  # Django's own backends do the same.
    return result


def stored_result(
    task: AnyTask, message: TaskMessage, details: Details, head: Head, value: object
) -> AnyResult:
    status = TaskResultStatus.READY
    if head.state == "done":
        status = TaskResultStatus.SUCCESSFUL
    elif head.state == "running" and (details.running or details.gave_up):
        status = TaskResultStatus.RUNNING
    elif head.state == "cancelled":
        status = TaskResultStatus.FAILED
        details.errors.append((class_path(JobCancelled), "The job was cancelled"))
    elif head.state == "failed":
        return failed_result(task, message, details, head.reason, head.ended)
    return task_result(task, message, details, status, head.ended, value)


def failed_result(
    task: AnyTask, message: TaskMessage, details: Details, reason: str, finished: float | None
) -> AnyResult:
    if not details.gave_up:  # It timed out, say, or killed its process.
        details.errors.append((class_path(JobFailed), reason))
    return task_result(task, message, details, TaskResultStatus.FAILED, finished)


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _time(timestamp: float | None) -> datetime | None:
    zone = UTC if settings.USE_TZ else None
    return None if timestamp is None else datetime.fromtimestamp(timestamp, zone)
