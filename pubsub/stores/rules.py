"""Azure's rules for names, texts and times, which every store checks before it acts."""

import re
from collections.abc import Sequence

from pubsub.stores.base import (
    ABSENT,
    FORBIDDEN_IN_KEYS,
    MAX_COMMIT_BYTES,
    MAX_KEY_LENGTH,
    MAX_MESSAGE_BYTES,
    MAX_MESSAGES_PER_READ,
    MAX_ROW_BYTES,
    MAX_VISIBILITY,
    MAX_WRITES_PER_COMMIT,
    Write,
)

QUEUE_NAME = re.compile(r"(?=.{3,63}\Z)[a-z0-9]+(-[a-z0-9]+)*")
BLOB_NAME = re.compile(r"[a-z0-9-]{3,63}/[0-9a-f]{32}")
_KEY = re.compile(rf"(?:(?![{re.escape(FORBIDDEN_IN_KEYS)}])[ -~]){{1,{MAX_KEY_LENGTH}}}")
_SCAN_BOUND = re.compile(rf"[ -~]{{0,{MAX_KEY_LENGTH + 1}}}")
_FORBIDDEN_CONTROL_BYTES = bytes(code for code in range(32) if code not in b"\t\n\r")


def check_queue(name: str) -> None:
    if not QUEUE_NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a valid queue name: use 3 to 63 lowercase letters, digits and single "
            "hyphens, with no hyphen at either end"
        )


def is_blob_name(name: str) -> bool:
    return BLOB_NAME.fullmatch(name) is not None


def check_blob(name: str) -> None:
    """Blob names are read from messages, so a forged one must not reach any other path."""
    if not is_blob_name(name):
        raise ValueError(
            f"{name[:100]!r} is not a valid blob name: it must be <queue>/<32 hex digits>"
        )


def check_text(text: str) -> None:
    data = text.encode()  # A lone surrogate raises a kind of ValueError.
    if len(data) > MAX_MESSAGE_BYTES:
        raise ValueError(f"a message holds at most {MAX_MESSAGE_BYTES} bytes, not {len(data)}")
    if (
        len(data.translate(None, _FORBIDDEN_CONTROL_BYTES)) != len(data)
        or "\ufffe" in text
        or "\uffff" in text
    ):
        raise ValueError(
            "a message must be legal XML text: no U+FFFE, no U+FFFF, and no control characters "
            "but tab, LF and CR"
        )


def check_put(text: str, delay: int) -> None:
    check_text(text)
    _check_range("delay", delay, 0, MAX_VISIBILITY)


def check_put_leased(text: str, seconds: int) -> None:
    check_text(text)
    _check_range("seconds", seconds, 1, MAX_VISIBILITY)


def check_lease(limit: int, seconds: int) -> None:
    check_limit(limit)
    _check_range("seconds", seconds, 1, MAX_VISIBILITY)


def check_update(seconds: int, text: str | None) -> None:
    _check_range("seconds", seconds, 0, MAX_VISIBILITY)
    if text is not None:
        check_text(text)


def check_limit(limit: int) -> None:
    _check_range("limit", limit, 1, MAX_MESSAGES_PER_READ)


def check_keys(*keys: str) -> None:
    """Partitions follow the same rule as keys."""
    for key in keys:
        if not _KEY.fullmatch(key):
            raise ValueError(
                f"{key[:100]!r} is not a valid record key: use 1 to {MAX_KEY_LENGTH} printable "
                f"ASCII characters, and none of {FORBIDDEN_IN_KEYS}"
            )


def check_scan(partition: str, start: str, end: str | None, limit: int | None) -> None:
    check_keys(partition)
    if not (_SCAN_BOUND.fullmatch(start) and _SCAN_BOUND.fullmatch(end or "")):
        raise ValueError("a scan's start and end must be printable ASCII, and as short as keys")
    if limit is not None:
        _check_range("limit", limit, 1, 2**63 - 1)


def check_commit(partition: str, writes: Sequence[Write]) -> None:
    _check_range("the number of writes", len(writes), 0, MAX_WRITES_PER_COMMIT)
    keys = [write.key for write in writes]
    check_keys(partition, *keys)
    if len(set(keys)) < len(keys):
        raise ValueError("a commit may write each key only once")
    for key, data, expect in writes:
        if not isinstance(data, bytes | None):
            raise TypeError(f"the data of {key!r} must be bytes or None")
        if data and len(data) > MAX_ROW_BYTES:
            raise ValueError(f"a row holds at most {MAX_ROW_BYTES} bytes, not {len(data)}")
        if expect == "" or (data is None and expect == ABSENT):
            raise ValueError(f"the write of {key!r} must expect a version, or None")
    if (total := sum(len(write.data or b"") for write in writes)) > MAX_COMMIT_BYTES:
        raise ValueError(f"a commit holds at most {MAX_COMMIT_BYTES} bytes, not {total}")


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
