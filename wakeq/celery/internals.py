"""All that the transport needs from Celery beyond kombu's interface. Tests guard each part."""

# Celery has no types.
# mypy: disable-error-code="import-untyped"

import weakref
from typing import Any

from celery._state import _get_active_apps
from celery.concurrency.thread import TaskPool
from celery.signals import worker_ready
from celery.worker.consumer import Mingle

_thread_pools: weakref.WeakSet[Any] = weakref.WeakSet()


def celery_apps() -> list[Any]:
    """The apps that use this transport. Celery does not tell a transport which app it serves."""
    apps = [app for app in list(_get_active_apps()) if app.configured]
    return [app for app in apps if "wakeq" in str(app.conf.broker_transport)]


def let_thread_pools_drop_tasks() -> None:
    """Put a blank behind each thread pool's waiting tasks. Its threads skip blanks.

    While an executor waits for its threads to end, it still refers to the last entry that it
    cancelled, and that task's message would not be released. `submit` takes a lock, so it is not
    safe here: Celery may be in a signal handler.
    """
    for pool in _thread_pools:
        pool.executor._work_queue.put(None)


def _note_pool(sender: Any, **_: Any) -> None:
    if isinstance(sender.pool, TaskPool):
        _thread_pools.add(sender.pool)


worker_ready.connect(_note_pool)
# A new worker learns from the others which tasks are revoked, but only on the transports listed.
Mingle.compatible_transports.add("wakeq")
