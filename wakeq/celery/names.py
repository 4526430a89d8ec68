"""Gives each of Celery's queue names a wakeq queue of its own."""

import functools
import hashlib
import re
from typing import Any

from pubsub import Queue
from pubsub.stores.rules import QUEUE_NAME
from pubsub.wire import MAX_ID_LENGTH

_RESERVED = re.compile(r"-(poison|shard-[0-9]+|[0-9a-f]{12})\Z")
"""The endings of dead letters, of shards, and of the names that are made here."""
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@functools.lru_cache(1024)
def queue_for(name: str) -> Queue[Any]:
    """The queue that holds the tasks of the Celery queue `name`."""
    if not QUEUE_NAME.fullmatch(name) or _RESERVED.search(name):
        readable = "-".join(re.findall("[a-z0-9]+", name.lower()))[:40].rstrip("-") or "queue"
        name = f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return Queue(name, id=_task_id)


def is_reply_queue(name: str) -> bool:
    """The rpc:// result backend names each client's queue with a bare UUID."""
    return bool(_UUID.fullmatch(name))


def _task_id(message: Any) -> str:
    """With this, a dead letter can be found by its task's id."""
    match message:
        case {"headers": {"id": str(id)}} if 0 < len(id) <= MAX_ID_LENGTH and id.isprintable():
            return id
    return "no-task-id"
