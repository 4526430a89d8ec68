"""What Django calls: enqueues tasks as jobs, gets their results, and checks the settings."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.tasks import Task, TaskResult
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

from listener.options import HandlerArguments, HandlerOptions
from pubsub.jobs import KEEP
from pubsub.jobs.details import DetailedJobs, Details
from pubsub.wire import JobTag
from triggers._runtime.clock import seconds
from triggers.errors import ConfigurationError
from wakeq.django.declared import AnyTask, declare, find_task, import_tasks
from wakeq.django.messages import TaskMessage, as_json, parse_result_id, queue_for, result_id
from wakeq.django.project import get_listener
from wakeq.django.results import AnyResult, as_enqueued, stored_result, task_result
from wakeq.django.transactions import NOT_INSTALLED, current_outbox, find_row
from wakeq.outbox.rows import new_row_id, read_pack

P = ParamSpec("P")
R = TypeVar("R")

_CONCURRENCY = 8
"""Each running task may hold a database connection."""


class BackendOptions(NamedTuple):
    database: str | None
    keep: int
    handler: HandlerArguments


class Backend(BaseTaskBackend):
    """Django makes one for each thread, so it keeps nothing but its settings."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True

    def validate_task(self, task: AnyTask) -> None:
        super().validate_task(task)
        declare(task)

    def enqueue(self, task: "Task[P, R]", args: Any, kwargs: Any) -> "TaskResult[P, R]":
        self.validate_task(task)
        options, at = self.read_options(), task.run_after
        if at and timezone.is_naive(at):
            at = timezone.make_aware(at, timezone.get_default_timezone())
        queue, row_id = queue_for(task.queue_name, self.alias), new_row_id()
        message = TaskMessage(
            id=result_id(queue, row_id),
            task=task.module_path,
            queue_name=task.queue_name,
            args=as_json(args),
            kwargs=as_json(kwargs),
            run_after=at.timestamp() if at else None,
        )
        result = task_result(task, message, Details(enqueued=time.time()))
        tag = JobTag(queue.name, message.id, row_id, "single", options.keep)
        if outbox := current_outbox(options.database):
            outbox.core.write_job(outbox.insert, queue, message, tag, at)
        else:
            DetailedJobs(get_listener().publisher, queue).submit(message, tag, at)
        task_enqueued.send(type(self), task_result=result)
        return cast("TaskResult[P, R]", result)

    def get_result(self, result_id: str) -> AnyResult:
        if parsed := parse_result_id(result_id):
            queue, row_id = parsed
            jobs = DetailedJobs(get_listener().publisher, queue)
            found = jobs.read(result_id)
            if not found and (row := find_row(row_id, self.read_options().database)):
                pack, _ = read_pack(row)
                if pack.job and pack.job.id == result_id:
                    message = queue.codec.decode(pack.bodies[0])
                    details = Details(enqueued=pack.enqueued)
                    return task_result(self._task_of(message), message, details)
            # A row is deleted only once its job exists, which may have happened meanwhile.
            if found := found or jobs.read(result_id):
                head, details, message, value = found
                return stored_result(self._task_of(message), message, details, head, value)
        raise TaskResultDoesNotExist(result_id)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        return list(self._problems())

    def read_options(self) -> BackendOptions:
        try:
            handler: Any = {"concurrency": _CONCURRENCY, **self.options}
            database, keep = handler.pop("database", None), handler.pop("keep", KEEP)
            if database is not None and database not in connections:
                raise ValueError(f"the database {database!r} is not in DATABASES")
            HandlerOptions.checked(**handler)
            kept = round(seconds(keep, "keep", least=60, most=2**31))
            return BackendOptions(database, kept, handler)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(
                f"The OPTIONS of TASKS[{self.alias!r}] are wrong: {error}"
            ) from None

    def _task_of(self, message: TaskMessage) -> AnyTask:
        if not message.id.startswith(f"{queue_for(message.queue_name, self.alias).name}."):
            raise TaskResultDoesNotExist(f"{message.id} belongs to another backend")
        if not find_task(message.task):
            import_tasks()
        if not (task := find_task(message.task)):
            raise TaskResultDoesNotExist(
                f"{message.id} is of the task {message.task!r}, which this project does not declare"
            )
        return as_enqueued(task, message, self.alias)

    def _problems(self) -> Iterator[checks.CheckMessage]:
        if not apps.is_installed("wakeq.django"):
            yield checks.Error("wakeq is not installed.", hint=NOT_INSTALLED, id="wakeq.E001")
        try:
            self.read_options()
            if not get_listener().describe().read_settings().records:
                yield checks.Error(
                    "Tasks keep their results in records, which are turned off.",
                    hint="Remove WAKEQ_RECORDS=none, or 'records' from the WAKEQ setting",
                    id="wakeq.E003",
                )
        except ImproperlyConfigured as error:
            yield checks.Error(str(error), id="wakeq.E002")
        except ConfigurationError as error:  # Commands such as `migrate` can do without storage.
            yield checks.Warning(str(error), id="wakeq.W001")
        if not self.queues:
            yield checks.Warning(
                f"TASKS[{self.alias!r}] allows any queue, but a worker reads only those that "
                "tasks are declared with, or that --queue names.",
                hint="List every queue in QUEUES",
                id="wakeq.W002",
            )
