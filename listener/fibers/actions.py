"""Reusable actions: tasks that go back to their owner's pool once they have run."""

from collections.abc import Coroutine
from typing import Protocol


class Action(Protocol):
    """A task that allocates nothing when it is enqueued. It pays only on very deep backlogs."""

    def execute(self) -> object: ...

    def release(self) -> object:
        """Called once after `execute`, even if that raised."""


def as_action(task: object, args: tuple[object, ...]) -> object:
    if args or not (hasattr(task, "execute") and hasattr(task, "release")):
        raise TypeError(
            "a task is a callable and its arguments, as in enqueue(fn, 1, 2), or a lone object "
            f"with execute() and release(); got {type(task).__name__}"
        )
    return task


def run_action(action: Action) -> None:
    try:
        result = action.execute()
        if result is not None and isinstance(result, Coroutine):
            result.close()
            raise TypeError(f"{type(action).__name__}.execute must be a def, not an async def")
    finally:
        action.release()
