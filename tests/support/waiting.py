"""Waits for a condition, in place of a fixed sleep."""

import asyncio
import inspect
import time

_INTERVAL = 0.01


def wait_until(condition, timeout=30):
    """Give the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, _gave_up(condition, timeout)
        time.sleep(_INTERVAL)
    return value


async def until(condition, timeout=30):
    """`wait_until` on the running loop's clock. `condition` may give an awaitable."""
    now = asyncio.get_running_loop().time
    deadline = now() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert now() < deadline, _gave_up(condition, timeout)
        await asyncio.sleep(_INTERVAL)


def _gave_up(condition, timeout):
    return f"{condition!r} was still false after {timeout} s"
