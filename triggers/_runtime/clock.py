"""Durations and clocks. Both clocks come from the event loop, so tests can use virtual time."""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import timedelta

Duration = float | timedelta


def seconds(duration: Duration, name: str, *, least: float = 0, most: float = math.inf) -> float:
    """Read the duration that the user gave for the option `name`."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {duration!r}")
    if not (least <= value <= most and math.isfinite(value)):
        bounds = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{name} must be finite and {bounds} seconds, not {value:g}")
    return float(value)


def monotonic() -> float:
    return asyncio.get_running_loop().time()


def wall_time() -> float:
    """Seconds since the epoch. Unlike `monotonic`, it runs on while a machine is suspended."""
    return wall_clock()()


def wall_clock() -> Callable[[], float]:
    """The running loop's `wall_time`, for use on any thread."""
    return getattr(asyncio.get_running_loop(), "wall_time", time.time)
