"""A listener's options, checked when they are given."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypedDict, Unpack

from listener.delivery import Middleware
from pubsub.limits import Limit
from pubsub.stores.base import MAX_MESSAGES_PER_READ, MAX_VISIBILITY
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import Duration, seconds

WorkerRule = Callable[[int], int]
"""From a queue's depth, in items, to a number of workers."""

_NO_LIMIT = 10**9
_ATTEMPTS = 25
_BARE_ATTEMPTS = 9
"""In a bare queue a crash looks like any attempt, so there are fewer, with faster-growing waits."""


def default_rule(depth: int) -> int:
    """A worker reads 32 messages a request, so a few keep any number of handlers busy."""
    return max(1, min(8, math.ceil(math.sqrt(depth / 32))))


def table_rule(below: Mapping[int, int], otherwise: int) -> WorkerRule:
    """`table_rule({100: 10, 1000: 50}, 100)`: 10 workers below 100 items, 50 below 1,000."""
    steps = sorted(below.items())
    if not all(type(workers) is int and workers >= 1 for workers in (*below.values(), otherwise)):
        raise ValueError("every worker count in a table must be a whole number, at least 1")
    return lambda depth: next((workers for limit, workers in steps if depth < limit), otherwise)


def whole_number(value: object, name: str, most: int = _NO_LIMIT) -> int:
    if type(value) is not int or not 1 <= value <= most:
        bounds = "at least 1" if most == _NO_LIMIT else f"from 1 to {most:,}"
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
    per_key: int
    limit: Limit | None
    lease: Duration
    max_attempts: int
    retry_for: Duration | None
    timeout: Duration | None
    retry_delay: Duration
    max_retry_delay: Duration
    poll: Duration | None
    workers: WorkerRule | None
    middleware: Sequence[Middleware]


@dataclass(frozen=True, slots=True)
class HandlerOptions:
    """How one queue's items are handled."""

    concurrency: int
    per_key: int
    """How many items of one key may run at once."""
    limit: Limit | None
    lease: int
    max_attempts: int
    retry_for: float | None
    timeout: float | None
    retry: Backoff
    doublings: int
    """How often the wait doubles from one retry to the next."""
    poll: float | None
    workers: WorkerRule | None
    middleware: tuple[Middleware, ...]

    @classmethod
    def checked(cls, format: str = "wakeq", /, **given: Unpack[HandlerArguments]) -> Self:
        """`format` is the queue's."""
        if unknown := given.keys() - HandlerArguments.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        timeout, poll, workers = given.get("timeout"), given.get("poll"), given.get("workers")
        most = math.inf if format == "wakeq" else MAX_VISIBILITY  # Bare retries stay in the queue.
        first = seconds(given.get("retry_delay", 2), "retry_delay", most=most)
        longest = given.get("max_retry_delay", max(3600, first))
        retry_for, attempts, doublings = given.get("retry_for"), _ATTEMPTS, 1
        if retry_for is not None:
            _check_retry_for(format, has_count="max_attempts" in given)
            attempts = _NO_LIMIT
        elif format != "wakeq" and "max_attempts" not in given:
            attempts, doublings = _BARE_ATTEMPTS, 2
        return cls(
            whole_number(given.get("concurrency", 32), "concurrency", 10_000),
            whole_number(given.get("per_key", 1), "per_key", 10_000),
            _limit(given.get("limit")),
            math.ceil(seconds(given.get("lease", 30), "lease", least=1, most=MAX_VISIBILITY)),
            whole_number(given.get("max_attempts", attempts), "max_attempts"),
            None if retry_for is None else seconds(retry_for, "retry_for"),
            None if timeout is None else seconds(timeout, "timeout", least=0.001),
            Backoff(first, seconds(longest, "max_retry_delay", least=first, most=most)),
            doublings,
            None if poll is None else seconds(poll, "poll", least=0.01),
            None if workers is None else _rule(workers),
            _middleware_list(given.get("middleware", ())),
        )


def _check_retry_for(format: str, *, has_count: bool) -> None:
    if has_count:
        raise ValueError("give retry_for or max_attempts, not both: each says when retries end")
    if format != "wakeq":
        raise ValueError(
            f"retry_for cannot be used with format={format!r}: such messages cannot record a "
            "crash, so an item that kills its process would do so for all that time. "
            "Give max_attempts and retry_delay"
        )


def checked_middleware(middleware: Middleware) -> Middleware:
    if not callable(middleware):
        raise TypeError(f"middleware must be a function of a Call, not {middleware!r}")
    for is_generator, decorator in (
        (inspect.isgeneratorfunction, "contextmanager"),
        (inspect.isasyncgenfunction, "asynccontextmanager"),
    ):
        if is_generator(middleware):
            raise TypeError(f"{middleware!r} yields, so decorate it with @contextlib.{decorator}")
    return middleware


def _middleware_list(middleware: Sequence[Middleware]) -> tuple[Middleware, ...]:
    if not isinstance(middleware, Sequence):
        raise TypeError(f"middleware must be a list, as in middleware=[...], not {middleware!r}")
    return tuple(map(checked_middleware, middleware))


def _limit(limit: Limit | None) -> Limit | None:
    if not isinstance(limit, Limit | None):
        raise TypeError(f"limit must be a Limit, as in limit=Limit(rate=10, per=60), not {limit!r}")
    return limit


def _rule(rule: WorkerRule) -> WorkerRule:
    if not callable(rule):
        raise TypeError(
            f"workers must be a function from depth to a worker count, not {rule!r}; "
            "to limit how many items run at once, set concurrency"
        )
    return rule
