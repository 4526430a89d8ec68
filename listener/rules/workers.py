"""Rules that turn a queue's depth, in items, into a number of workers."""

import math
from collections.abc import Callable, Mapping

WorkerRule = Callable[[int], int]


def default_rule(depth: int) -> int:
    """A worker reads 32 messages a request, so a few keep any number of handlers busy."""
    return max(1, min(8, math.ceil(math.sqrt(depth / 32))))


def table_rule(below: Mapping[int, int], otherwise: int) -> WorkerRule:
    """`table_rule({100: 10, 1000: 50}, 100)`: 10 workers below 100 items, 50 below 1,000."""
    steps = sorted(below.items())
    if not all(type(workers) is int and workers >= 1 for workers in (*below.values(), otherwise)):
        raise ValueError("every worker count in a table must be a whole number, at least 1")
    return lambda depth: next((workers for limit, workers in steps if depth < limit), otherwise)
