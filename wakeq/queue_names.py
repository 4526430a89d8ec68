"""Maps another library's queue names onto Azure's rules, so that no two share a queue."""

import hashlib
import re

from pubsub.stores.rules import QUEUE_NAME

_RESERVED = re.compile(r"-(poison|shard-[0-9]+|[0-9a-f]{12})\Z")
"""The endings of dead letters, of shards, and of the names that are made here."""


def legal_queue_name(name: str, longest: int = 63) -> str:
    """`name` itself if Azure allows it, or else its readable part and a hash."""
    if len(name) <= longest and QUEUE_NAME.fullmatch(name) and not _RESERVED.search(name):
        return name
    words = "-".join(re.findall("[a-z0-9]+", name.lower()))
    readable = words[: min(40, longest - 13)].rstrip("-") or "queue"
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
