"""Turns items, times and figures into text that is safe to show."""

import contextlib
import re
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from pubsub import Queue
from pubsub.codec import CODEC_TAG
from triggers._runtime.text import counted, printable
from triggers.errors import hide_secrets

LONGEST_ITEM = 256 * 1024
"""In bytes. Of a longer item, only the start is shown."""

_PREVIEW = 160
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s{}\[\],:"]+')
_UNITS = [(86400, "day"), (3600, "hour"), (60, "minute")]


def visible(text: str) -> str:
    """Hide keys, and spell out controls, which could reorder or hide what is around them."""
    return re.sub(r"[^\n\t]+", lambda line: printable(line[0]), hide_secrets(text))


def relative(moment: datetime) -> str:
    ahead = (moment - datetime.now(UTC)).total_seconds()
    for length, unit in _UNITS:
        if abs(ahead) >= length:
            span = counted(round(abs(ahead) / length), unit)
            return f"in {span}" if ahead > 0 else f"{span} ago"
    return "within a minute" if ahead > 1 else "just now"


def preview(body: bytes) -> str:
    return body[:_PREVIEW].decode(errors="replace") + "…" * (len(body) > _PREVIEW)


def item_text(body: bytes, queue: Queue[Any]) -> str:
    text = body[:LONGEST_ITEM].decode(errors="backslashreplace")
    if len(body) > LONGEST_ITEM:
        return f"{text}… ({len(body):,} bytes in all)"
    if body.startswith(CODEC_TAG):
        with contextlib.suppress(Exception):  # A user's codec may raise anything.
            return repr(queue.codec.decode(body))[:LONGEST_ITEM]
    try:
        from_json(body)
    except ValueError:
        return text
    return text if queue.format in ("text", "bytes") else _indented(text)


def why_not_editable(body: bytes, queue: Queue[Any]) -> str:
    """Empty if a text box can hold the item, and give it back unchanged."""
    if len(body) > LONGEST_ITEM:
        return f"It is over {LONGEST_ITEM // 1024} KB."
    text = body.decode(errors="replace")
    if queue.format == "bytes" or body.startswith(CODEC_TAG) or text.encode() != body:
        return "It is not stored as text."
    if "\0" in text or (queue.format == "text" and "\r" in text):
        return "It has characters that a browser would change."
    if hide_secrets(text) != text:
        return "It holds a key, which no page shows."
    return ""


def _indented(json: str) -> str:
    """Only the spacing changes. Parsing and writing it again would round its numbers."""
    depth, parts = 0, []
    for token in _JSON_TOKEN.findall(json):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * depth
        if token in ("{", "[", ","):
            parts += [token, new_line]
        elif token in ("}", "]"):
            parts += [new_line, token]
        else:
            parts.append(": " if token == ":" else token)
    return "".join(parts)
