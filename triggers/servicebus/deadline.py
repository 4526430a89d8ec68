"""Bounds a call into the SDK, which sometimes swallows a cancellation."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_INSIST_EVERY = 0.05


async def within(seconds: float, call: Coroutine[Any, Any, T]) -> T:
    """Raises `TimeoutError`. However this ends, `call` has ended first."""
    task = asyncio.create_task(call)
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise TimeoutError
        return task.result()
    finally:
        _insist(task)
        if not task.done():
            await asyncio.wait([task])


def _insist(task: asyncio.Task[Any]) -> None:
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    if task.cancel():
        task.get_loop().call_later(_INSIST_EVERY, _insist, task)
