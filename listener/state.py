"""What a queue's listener is doing, and has done."""

from dataclasses import dataclass
from typing import Literal

from listener.rules.wake import State

Link = Literal["up", "down", "none"]


@dataclass(slots=True)
class Totals:
    handled: int = 0
    failed: int = 0
    dead_letters: int = 0
    lost_leases: int = 0


@dataclass(frozen=True, slots=True)
class QueueState:
    """A snapshot that costs no request. Totals run from the start of `run` or `serve`."""

    queue: str
    state: State = State.STOPPED
    link: Link = "down"
    """Unless it is "up", the queue is polled."""
    depth: int = 0
    """Messages, at the last count."""
    depth_items: int = 0
    """An estimate."""
    active_workers: int = 0
    peak_workers: int = 0
    held: int = 0
    """Messages under lease."""
    requests: int = 0
    triggers: int = 0
    handled: int = 0
    failed: int = 0
    """Attempts that failed."""
    dead_letters: int = 0
    lost_leases: int = 0
    error: str | None = None
    """Why the state is "failed"."""
    paused: bool = False
