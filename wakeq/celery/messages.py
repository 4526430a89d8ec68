"""A message on its way between kombu and wakeq."""

# kombu has few types.
# mypy: disable-error-code="no-untyped-call"

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from kombu.utils import json as kombu_json

Payload = dict[str, Any]
"""kombu's form of a message: its body, headers and properties."""


class Received(NamedTuple):
    """A message that waits for Celery to take it, and then to settle it."""

    queue: str
    item: Any
    settle: Callable[[Exception | None], None]
    """Takes what a handler would raise, or None for an acknowledgement. Any thread may call it."""
    redelivered: bool = False


def to_item(payload: Payload) -> Any:
    """Plain JSON values. kombu has its own way to write the dates and UUIDs in headers."""
    return json.loads(kombu_json.dumps(payload))


def to_payload(item: Any) -> Payload:
    payload: Payload = kombu_json.loads(json.dumps(item))
    return payload


def seconds_until_due(item: Any) -> float:
    """An ETA that cannot be read counts as due, and the worker then reports it."""
    try:
        eta = datetime.fromisoformat(item["headers"]["eta"])
        return max(0, (eta - datetime.now(UTC)).total_seconds())
    except (KeyError, TypeError, ValueError):
        return 0
