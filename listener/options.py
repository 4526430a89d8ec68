"""A listener's options, checked when they are given."""

import math
from dataclasses import dataclass
from typing import Self, TypedDict, Unpack

from listener.rules.workers import WorkerRule, default_rule
from pubsub.stores.base import MAX_MESSAGES_PER_READ, MAX_VISIBILITY
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import Duration, seconds


def whole_number(value: object, name: str, most: int = 10**9) -> int:
    if type(value) is not int or not 1 <= value <= most:
        bounds = "at least 1" if most == 10**9 else f"from 1 to {most:,}"
        raise ValueError(f"{name} must be a whole number, {bounds}, not {value!r}")
    return value


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """How a listener reads its queues."""

    max_idle: float = 5
    idle: Backoff = Backoff(0.025, 2)  # noqa: RUF009
    batch_size: int = MAX_MESSAGES_PER_READ
    workers: WorkerRule = default_rule

    @classmethod
    def checked(
        cls,
        max_idle: Duration,
        min_interval: Duration,
        max_interval: Duration | None,
        batch_size: int,
        workers: WorkerRule,
    ) -> Self:
        shortest = seconds(min_interval, "min_interval", least=0.001)
        if max_interval is None:
            max_interval = max(2, shortest)
        return cls(
            seconds(max_idle, "max_idle"),
            Backoff(shortest, seconds(max_interval, "max_interval", least=shortest)),
            whole_number(batch_size, "batch_size", MAX_MESSAGES_PER_READ),
            _rule(workers),
        )


class HandlerArguments(TypedDict, total=False):
    """The arguments that `on` and `on_batch` share."""

    concurrency: int
    lease: Duration
    max_attempts: int
    timeout: Duration | None
    retry_delay: Duration
    max_retry_delay: Duration
    poll: Duration | None
    workers: WorkerRule | None


@dataclass(frozen=True, slots=True)
class HandlerOptions:
    """How one queue's items are handled."""

    concurrency: int
    lease: int
    max_attempts: int
    timeout: float | None
    retry: Backoff
    poll: float | None
    workers: WorkerRule | None

    @classmethod
    def checked(cls, **given: Unpack[HandlerArguments]) -> Self:
        if unknown := given.keys() - HandlerArguments.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        timeout, poll, workers = given.get("timeout"), given.get("poll"), given.get("workers")
        first = seconds(given.get("retry_delay", 2), "retry_delay", most=MAX_VISIBILITY)
        longest = given.get("max_retry_delay", max(300, first))
        return cls(
            whole_number(given.get("concurrency", 32), "concurrency", 10_000),
            math.ceil(seconds(given.get("lease", 30), "lease", least=1, most=MAX_VISIBILITY)),
            whole_number(given.get("max_attempts", 5), "max_attempts"),
            None if timeout is None else seconds(timeout, "timeout", least=0.001),
            Backoff(first, seconds(longest, "max_retry_delay", least=first, most=MAX_VISIBILITY)),
            None if poll is None else seconds(poll, "poll", least=0.01),
            None if workers is None else _rule(workers),
        )


def _rule(rule: WorkerRule) -> WorkerRule:
    if not callable(rule):
        raise TypeError(
            f"workers must be a function from depth to a worker count, not {rule!r}; "
            "to limit how many items run at once, set concurrency"
        )
    return rule
