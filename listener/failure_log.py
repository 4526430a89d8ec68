"""Logs one queue's failures and dead letters, so that an outage does not flood the log."""

import asyncio
import logging
import threading
import traceback
from collections import Counter

from listener.delivery import Reject, Retry
from pubsub.dead_letters import DeadLetter
from triggers._runtime.log import get_logger
from triggers._runtime.text import describe
from triggers.errors import hide_secrets

log = get_logger("wakeq.listener")

_COUNT_EVERY = 60.0
_FORGET_AFTER = 3600.0
_MOST_KINDS = 100
_DEAD_LETTER_LINES = 10
"""So many dead letters get a line of their own between two counts."""


class FailureLog:
    """Failures are alike if they raise the same type of exception along the same lines of code."""

    def __init__(self, queue: str) -> None:
        self._queue, self._clock = queue, asyncio.get_running_loop().time
        self._lock = threading.Lock()
        self._latest: dict[object, tuple[float, str]] = {}
        """For each kind of failure, when it last happened and what it said."""
        self._repeats: Counter[object] = Counter()
        self._dead_letters, self._latest_reason = 0, ""
        self._fatal_errors: dict[str, BaseException] = {}
        self._counted_at = self._clock()

    def failure(self, which: str, attempt: int, error: BaseException) -> None:
        """Any thread may call this."""
        kind, now, text = _kind_of(error), self._clock(), describe(error)
        with self._lock:
            if kind not in self._latest and len(self._latest) >= _MOST_KINDS:
                kind = "any other"
            is_repeat = kind in self._latest
            self._latest[kind] = now, text
            if is_repeat:
                self._repeats[kind] += 1
        level = logging.DEBUG if is_repeat else logging.WARNING
        about = which, self._queue, attempt
        log.log(level, "%s of queue %r failed on attempt %d", *about, exc_info=error)

    def keep_for_dead_letter(self, item_id: str, error: BaseException) -> None:
        """An exception holds its frames' variables, so only those that will be logged are kept."""
        if isinstance(error, Reject | Retry) and not error.__cause__:
            return  # The handler chose this outcome, and the line gives its reason.
        if self._dead_letters + len(self._fatal_errors) < _DEAD_LETTER_LINES:
            self._fatal_errors[item_id] = error

    def dead_letter(self, letter: DeadLetter) -> None:
        self._dead_letters += 1
        self._latest_reason = letter.reason
        error = self._fatal_errors.pop(letter.id, None)
        is_listed = self._dead_letters <= _DEAD_LETTER_LINES
        log.log(
            logging.ERROR if is_listed else logging.DEBUG,
            "Item %r of queue %r is dead: %s",
            *(letter.id, self._queue, letter.reason),
            exc_info=error,
            extra={"queue": self._queue, "item_id": letter.id, "attempt": letter.attempts},
        )

    def log_counts_if_due(self) -> None:
        if self._clock() - self._counted_at >= _COUNT_EVERY:
            self.log_counts()

    def log_counts(self) -> None:
        """Say how much has been left out since the last time."""
        now = self._counted_at = self._clock()
        with self._lock:
            repeats = [(count, self._latest[kind][1]) for kind, count in self._repeats.items()]
            self._repeats.clear()
            self._latest = {k: v for k, v in self._latest.items() if now - v[0] < _FORGET_AFTER}
        for count, text in repeats:
            log.warning(
                "%d more %s in queue %r failed in the same way, the latest with %s",
                *(count, "attempt" if count == 1 else "attempts", self._queue, text),
            )
        if (unlisted := self._dead_letters - _DEAD_LETTER_LINES) > 0:
            log.error(
                "%d more %s of queue %r died, the latest with %s; `wakeq dead list` shows them all",
                *(unlisted, "item" if unlisted == 1 else "items", self._queue, self._latest_reason),
            )
        self._dead_letters = 0
        self._fatal_errors.clear()


def traceback_text(error: BaseException) -> str:
    """The traceback, with no local variable, key or SAS in it."""
    try:
        return hide_secrets("".join(traceback.format_exception(error)))
    except Exception:  # An exception's attributes may raise anything.
        return ""


def _kind_of(error: BaseException) -> object:
    lines = traceback.walk_tb(error.__traceback__)
    return type(error), *((frame.f_code, number) for frame, number in lines)
