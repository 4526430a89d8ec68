"""Gives each of Celery's queue names a wakeq queue of its own."""

import functools
import re
from typing import Any

from pubsub import Queue
from pubsub.wire import MAX_ID_LENGTH
from wakeq.queue_names import legal_queue_name

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@functools.lru_cache(1024)
def queue_for(name: str) -> Queue[Any]:
    """The queue that holds the tasks of the Celery queue `name`."""
    return Queue(legal_queue_name(name), id=_task_id)


def is_reply_queue(name: str) -> bool:
    """The rpc:// result backend names each client's queue with a bare UUID."""
    return bool(_UUID.fullmatch(name))


def _task_id(message: Any) -> str:
    """With this, a dead letter can be found by its task's id."""
    match message:
        case {"headers": {"id": str(id)}} if 0 < len(id) <= MAX_ID_LENGTH and id.isprintable():
            return id
    return "no-task-id"
