"""Which waiting items a free slot takes next: one at a time, in batches, or one for each key."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from threading import Lock
from typing import Any, Protocol

from listener.handler import CallChain, Entry
from listener.rules.outcome import Progress
from listener.signature import Batching

_LOCK_RETRY = 0.001


class Policy(Protocol):
    """`take`, `done` and `split` are called on any thread, and the rest on the event loop."""

    items_per_call: int = 1
    keeps_order: bool = False
    needs_done: bool = False
    """Otherwise `done` is not called for a call that succeeds, which saves time."""
    blocked: int = 0
    """Items that wait for something other than a slot."""

    def calls_ready(self, free_slots: int) -> int:
        """How many of the free slots have something to take now."""

    def take(self) -> Sequence[Entry]:
        """The items of the next call. Raises `IndexError` if there is none."""

    def done(self, entries: Sequence[Entry]) -> None:
        """Their handler has returned or raised."""
        return

    def split(self, taken: Sequence[Entry], failed: Sequence[Entry], most_halvings: float) -> bool:
        """Queue the items that `failed` again as two calls, if that can be done."""
        return False

    def flush(self) -> None:
        """Let the items that are waiting start without company."""
        return

    def unblock_all(self) -> None:
        """Put every item that has not started back among those waiting, to be released."""
        return


def entries_of(progress: Progress) -> "zip[Entry]":
    return zip(repeat(progress), range(progress.size), repeat(None))


class OneByOne(Policy):
    def __init__(self, waiting: deque[Entry]) -> None:
        self._waiting = waiting

    def calls_ready(self, free_slots: int) -> int:
        return min(free_slots, len(self._waiting))

    def take(self) -> Sequence[Entry]:
        return (self._waiting.popleft(),)


class Batch(list[Entry]):
    halvings = 0


class Batches(Policy):
    """A batch is made only when a slot is free, so that it fills while the slots are busy."""

    def __init__(self, waiting: deque[Entry], batching: Batching, on_due: Callable[[], None]):
        self._waiting, self._on_due = waiting, on_due
        self.items_per_call, self._max_wait = batching
        self._batches: deque[Batch] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._overdue = False

    def calls_ready(self, free_slots: int) -> int:
        waiting, size = self._waiting, self.items_per_call
        while len(self._batches) < free_slots and len(waiting) >= (1 if self._overdue else size):
            self._batches.append(Batch([waiting.popleft() for _ in range(min(size, len(waiting)))]))
            self._stop_timer()
        if not waiting:
            self._stop_timer()
        elif not (self._timer or self._overdue):
            self._timer = asyncio.get_running_loop().call_later(self._max_wait, self.flush)
        return min(free_slots, len(self._batches))

    def take(self) -> Sequence[Entry]:
        return self._batches.popleft()

    def split(self, taken: Sequence[Entry], failed: Sequence[Entry], most_halvings: float) -> bool:
        assert isinstance(taken, Batch)
        halvings, middle = taken.halvings, len(failed) // 2
        if not middle or halvings >= most_halvings:
            return False
        for half in (Batch(failed[middle:]), Batch(failed[:middle])):
            half.halvings = halvings + 1
            self._batches.appendleft(half)
        return True

    def flush(self) -> None:
        self._stop_timer()
        self._overdue = True
        self._on_due()

    def unblock_all(self) -> None:
        self._stop_timer()
        self._waiting.extend(entry for batch in take_newest(self._batches) for entry in batch)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._overdue = None, False


class OnePerKey(Policy):
    """For `serial_by`. One item at a time owns a key, so a busy key takes only one slot.

    An item that finds its key owned joins that key's line. When the owner is done, the next in
    line becomes the owner and goes to the back of the waiting items.
    """

    keeps_order = needs_done = True

    def __init__(self, waiting: deque[Entry], chain: CallChain, key_of: Callable[[Any], Hashable]):
        self._waiting, self._chain, self._key_of = waiting, chain, key_of
        self._lines: dict[Hashable, deque[Entry] | None] = {}
        """Only keys that are owned, so that an idle key costs no memory."""
        self._lock = Lock()

    def calls_ready(self, free_slots: int) -> int:
        return min(free_slots, len(self._waiting))

    def take(self) -> Sequence[Entry]:
        lines, decode, new_context = self._lines, self._chain.decode, self._chain.new_context
        # The lock is held from the taking to the owning, or a later item could get in between.
        if not self._lock.acquire(False):
            self._wait_for_lock()
        try:
            while True:
                progress, index, decoded = entry = self._waiting.popleft()
                if decoded:
                    return (entry,)
                try:
                    item = decode(entry)
                    decoded = item, new_context().run(self._key_of, item)
                    owned = decoded[1] in lines
                except (Exception, SystemExit) as error:
                    self._chain.fail([entry], error)
                    continue
                if not owned:
                    lines[decoded[1]] = None
                    return ((progress, index, decoded),)
                line = lines[decoded[1]] = lines[decoded[1]] or deque()
                line.append((progress, index, decoded))
                self.blocked += 1
        finally:
            self._lock.release()

    def done(self, entries: Sequence[Entry]) -> None:
        decoded = entries[0][2]
        assert decoded
        if not self._lock.acquire(False):
            self._wait_for_lock()
        try:
            if line := self._lines.pop(decoded[1]):
                self._lines[decoded[1]] = line
                self._waiting.append(line.popleft())
                self.blocked -= 1
        finally:
            self._lock.release()

    def unblock_all(self) -> None:
        with self._lock:
            unstarted = take_newest(self._waiting)
            idle_keys = [decoded[1] for _, _, decoded in unstarted if decoded]
            for line in filter(None, self._lines.values()):
                unstarted += take_newest(line)
            for key in idle_keys:  # After a pause, nothing would ever free them.
                del self._lines[key]
            self._waiting.extend((progress, index, None) for progress, index, _ in unstarted)
            self.blocked = 0

    def _wait_for_lock(self) -> None:
        # Threads that queue on a lock go on handing it round, and the GIL with it, for every item.
        while not self._lock.acquire(False):
            time.sleep(_LOCK_RETRY)


def take_newest(waiting: deque[Any], most: float = math.inf) -> list[Any]:
    """Remove the newest, up to `most`, while other threads may be taking the oldest."""
    taken: list[Any] = []
    try:
        while len(taken) < most:
            taken.append(waiting.pop())
    except IndexError:
        pass
    return taken[::-1]
