"""A task as it is stored: its message, its queue, and the id of its result."""

import base64
import functools
import json
import re
from typing import Any

from django.tasks import DEFAULT_TASK_BACKEND_ALIAS
from django.utils.json import normalize_json
from pydantic import BaseModel

from pubsub.queue import Queue
from pubsub.stores.rules import QUEUE_NAME
from wakeq.queue_names import legal_queue_name

_LONGEST_QUEUE_NAME = 40
"""A result's id names its queue, and Django wants ids shorter than 64 characters."""
_RESULT_ID = re.compile(r"(django-[a-z0-9-]{1,33})\.([A-Za-z0-9_-]{22})")


class TaskMessage(BaseModel):
    id: str
    task: str
    queue_name: str
    args: list[Any]
    kwargs: dict[str, Any]
    run_after: float | None = None


def as_json(value: object) -> Any:
    """`value` as Django's tasks get it back: tuples become lists, and keys become text."""
    return json.loads(json.dumps(normalize_json(value), allow_nan=False))


def queue_for(name: str, backend: str = DEFAULT_TASK_BACKEND_ALIAS) -> Queue[TaskMessage]:
    """The queue that holds the tasks of one of a backend's queues."""
    is_default = backend == DEFAULT_TASK_BACKEND_ALIAS
    full_name = f"django-{name}" if is_default and name else f"django {backend!r} {name!r}"
    return _queue(legal_queue_name(full_name, _LONGEST_QUEUE_NAME))


def result_id(queue: Queue[TaskMessage], row_id: str) -> str:
    """`get_result` is given only this, so it says where the job is, or else its outbox row."""
    return f"{queue.name}.{base64.urlsafe_b64encode(bytes.fromhex(row_id)).decode().rstrip('=')}"


def parse_result_id(text: object) -> tuple[Queue[TaskMessage], str] | None:
    match = _RESULT_ID.fullmatch(text) if isinstance(text, str) else None
    if not (match and QUEUE_NAME.fullmatch(match[1])) or re.search(r"-shard-\d+\Z", match[1]):
        return None
    return _queue(match[1]), base64.urlsafe_b64decode(f"{match[2]}==").hex()


@functools.lru_cache(1024)
def _queue(name: str) -> Queue[TaskMessage]:
    return Queue(name, TaskMessage, id=lambda message: message.id)
