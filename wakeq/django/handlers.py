"""Makes the project's listener run tasks, and send what is left in its outboxes."""

import functools
import math
import os
import socket
import time
from traceback import format_exception
from typing import Any

from django.db import connections
from django.tasks import TaskContext, TaskResultStatus, task_backends
from django.tasks.signals import task_finished, task_started

from listener.app import Listener
from listener.delivery import Defer, Delivery, Reject, Retry
from listener.options import HandlerOptions
from pubsub.dead_letters import DeadLetter
from pubsub.jobs.details import DetailedJobs
from triggers._runtime.text import describe
from triggers._runtime.user_code import guarded
from triggers.errors import ConfigurationError
from wakeq.django.backend import Backend
from wakeq.django.connections import close_old_connections
from wakeq.django.declared import declared, find_task, import_tasks
from wakeq.django.messages import TaskMessage, as_json, queue_for
from wakeq.django.project import get_project
from wakeq.django.results import AnyResult, as_enqueued, class_path, failed_result, task_result
from wakeq.django.transactions import has_outbox, outbox_for

QUEUES_VARIABLE = "WAKEQ_DJANGO_QUEUES"


def get_worker() -> Listener:
    """The project's listener, with a handler for each queue of tasks."""
    project = get_project()
    if not project.runs_tasks:
        import_tasks()
        for backend, name in _chosen_queues():
            _TaskHandler(project.listener, backend, name).register()
        for alias in filter(has_outbox, connections):
            outbox_for(alias).core.attach(project.listener)
        project.runs_tasks = True
    return project.listener


def _chosen_queues() -> list[tuple[Backend, str]]:
    chosen = set(filter(None, os.environ.get(QUEUES_VARIABLE, "").split(",")))
    queues = []
    for backend in task_backends.all():
        if isinstance(backend, Backend):
            in_use = {t.queue_name for t in declared.values() if t.backend == backend.alias}
            names = backend.queues or chosen or in_use
            queues += [(backend, name) for name in sorted(names) if not chosen or name in chosen]
    if unknown := chosen - {name for _, name in queues}:
        raise ConfigurationError(
            f"No wakeq backend has the queue {min(unknown)!r}. Add it to QUEUES in TASKS"
        )
    return queues


class _TaskHandler:
    """Runs one queue's tasks. An async task gets an event loop of its own, as in a WSGI view."""

    def __init__(self, app: Listener, backend: Backend, name: str) -> None:
        self._app, self._backend, self._queue = app, backend, queue_for(name, backend.alias)
        self._arguments = backend.read_options().handler
        self._options = HandlerOptions.checked(**self._arguments)
        # Django's tasks expect no retry after an error. One whose worker died still runs again.
        self._retries_errors = bool(self._arguments.keys() & {"max_attempts", "retry_for"})

    def register(self) -> None:
        self._app.on(self._queue, **self._arguments)(self.run_task)
        self._app.on_dead_letter(self._announce_failure)

    def run_task(self, message: TaskMessage, delivery: Delivery) -> object:
        # A thread that passes its timeout runs on, but its attempt has already failed.
        deadline = time.monotonic() + (self._options.timeout or math.inf)
        jobs, worker = DetailedJobs(self._app.publisher, self._queue), _worker_id()
        change = functools.partial(
            jobs.change, message.id, message, delivery.enqueued_at.timestamp()
        )
        if not (found := find_task(message.task)):
            # It is tried again, since a newer worker may know it.
            raise LookupError(
                f"This worker has no task {message.task[:200]!r}. Declare it in an application's "
                "tasks.py, or add its module to WAKEQ['imports']"
            )
        task = as_enqueued(found, message, self._backend.alias)
        details = change(lambda details, now: details.start_run(worker, now))
        result = task_result(task, message, details, TaskResultStatus.RUNNING)
        task_started.send_robust(type(self._backend), task_result=result)
        context: list[Any] = [TaskContext(task_result=result)] if task.takes_context else []
        try:
            value = as_json(guarded(lambda: task.call(*context, *result.args, **result.kwargs)))
            self._queue.result_codec.encode(value)  # A refusal is then the task's own error.
        except Defer:
            change(lambda details, now: details.end_run(None, final=False))
            raise
        except Exception as error:
            if time.monotonic() >= deadline:
                raise
            final = self._is_final(error, delivery)
            recorded = class_path(type(error)), "".join(format_exception(error))
            details = change(lambda details, now: details.end_run(recorded, final=final))
            if final:
                self._finished(failed_result(task, message, details, "", time.time()))
                if not isinstance(error, Reject):
                    raise Reject(describe(error)) from error
            raise
        if time.monotonic() < deadline:
            status = TaskResultStatus.SUCCESSFUL
            self._finished(task_result(task, message, details, status, time.time(), value))
        return value

    def _is_final(self, error: Exception, delivery: Delivery) -> bool:
        if isinstance(error, Reject) or delivery.attempt >= self._options.max_attempts:
            return True
        return not (self._retries_errors or isinstance(error, Retry))

    def _announce_failure(self, letter: DeadLetter) -> None:
        """For a task that could not say so itself, as when it timed out or killed its process."""
        if letter.queue != self._queue.name:
            return
        if found := DetailedJobs(self._app.publisher, self._queue).read(letter.id):
            _, details, message, _ = found
            if not details.gave_up and (task := find_task(message.task)):
                task = as_enqueued(task, message, self._backend.alias)
                with close_old_connections():
                    self._finished(
                        failed_result(task, message, details, letter.reason, time.time())
                    )

    def _finished(self, result: AnyResult) -> None:
        # Django logs a receiver's error. Raised here, it would run the task again.
        task_finished.send_robust(type(self._backend), task_result=result)


def _worker_id() -> str:
    return f"{socket.gethostname()[:50]}:{os.getpid()}"
