"""A chaos run: rounds of faults, each followed by a calm in which the promises are judged.

A listener that starts reads every queue, and so does one that hears a trigger, which would hide
stranded work. So a round ends by killing every publisher, and every listener but the oldest. That
one must then handle all that was acknowledged, with nothing published, notified or started.
"""

import contextlib
import itertools
import os
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass
from unittest.mock import patch

from pubsub import Admin
from tests.chaos import programs
from tests.chaos.backends import BACKENDS
from tests.support.processes import Processes


@dataclass(frozen=True)
class Plan:
    """The run goes on until it has at least these items, kills and outages."""

    backend: str = "embedded"
    items: int = 200_000
    kills: int = 100
    outages: int = 10
    rounds: int = 8
    listeners: int = 3
    publishers: int = 2
    largest_call: int = 3000
    """Items in one `publish_many`. This size reaches `items` about as soon as `kills`."""
    short_wait: int = 3
    long_wait: int = 15
    """Leases and delays are of both lengths. Only what outlasts a cover can show as stranded.

    The processes make a timer of any delay or retry that is longer than `short_wait`.
    """
    longest_fault: float = 7.0
    patience: float = 120.0
    seed: int = 0


@dataclass
class Figures:
    acknowledged: int = 0
    refused: int = 0
    kills: int = 0
    outages: int = 0
    storage_faults: int = 0
    pauses: int = 0
    timers_fired: int = 0
    lost: int = 0
    stranded: int = 0
    dead_letters: int = 0
    duplicates: int = 0
    crashes: int = 0
    """Processes that ended without being killed."""
    overlaps: int = 0
    """Items that a process started while it ran another with the same `serial_by` key."""
    unused_handlers: int = 0
    """Kinds of handler that have handled nothing, and so have not been judged."""
    longest_recovery: float = 0

    @property
    def passed(self):
        return self.timers_fired > 0 and not any(
            [self.lost, self.stranded, self.crashes, self.overlaps, self.unused_handlers]
        )


def run(plan, folder, on_round=lambda figures: None):
    rng = random.Random(plan.seed)
    with (
        BACKENDS[plan.backend](folder, rng) as backend,
        patch.dict(os.environ, backend.env),
        Admin() as admin,
        Processes(folder) as processes,
    ):
        chaos = Chaos(plan, backend, processes, admin, rng)
        for number in range(1, plan.rounds + 1):
            chaos.storm(share=number / plan.rounds)
            chaos.judge()
            on_round(chaos.figures)
        return chaos.figures


class Chaos:
    def __init__(self, plan, backend, processes, admin, rng):
        self._plan, self._backend, self._rng = plan, backend, rng
        self._processes, self._admin = processes, admin
        self._listeners, self._publishers = [], []
        self._faults = {}  # One of each kind at a time, with when it ends.
        self._outages = itertools.cycle(backend.bus_outages)
        self._waits = [plan.short_wait, plan.long_wait]
        self._lost = set()
        self.figures = Figures()

    def storm(self, share):
        """Deal faults until this share of the plan is met."""
        plan, figures, rng = self._plan, self.figures, self._rng
        self._replace_the_dead()
        self._publishers[0].wait_for("acknowledged", len(programs.BUSY_QUEUES))
        try:
            while (
                figures.acknowledged < share * plan.items
                or figures.kills < share * plan.kills
                or figures.outages < share * plan.outages
            ):
                self._replace_the_dead()
                time.sleep(rng.uniform(0.1, 0.9))
                self._end_faults(time.monotonic())
                self._deal_a_fault()
                figures.acknowledged = sum(map(len, self._processes.records("acknowledged")))
            self._listeners[0].wait_for("ready")
            for child in self._publishers + self._listeners[1:]:
                self._kill(child)
        finally:
            self._end_faults(float("inf"))

    def judge(self):
        """What the survivor leaves is stranded if a new listener finds it, and otherwise lost."""
        figures, began = self.figures, time.monotonic()
        left = self._wait_for_the_rest()
        figures.longest_recovery = max(figures.longest_recovery, round(time.monotonic() - began, 1))
        if left:
            self._start_listener()
            lost = self._wait_for_the_rest()
            self._lost |= lost
            figures.stranded += len(left - lost)
        runs = Counter(self._processes.records("handled"))
        figures.acknowledged = len(self._acknowledged())
        figures.refused = sum(self._processes.records("refused"))
        figures.lost, figures.dead_letters = len(self._lost), len(self._dead())
        figures.duplicates = runs.total() - len(runs)
        figures.timers_fired = len(set(self._processes.records("fired")))
        figures.overlaps = len(self._processes.records("overlap"))
        used = {key.partition("/")[0] for key in runs}
        figures.unused_handlers = sum(queue.name not in used for queue in programs.BUSY_QUEUES)
        self._bury_crashed()

    def _deal_a_fault(self):
        figures, rng = self.figures, self._rng
        # Killing only those that have started keeps a slow machine from killing all work.
        ready = [c for c in self._listeners + self._publishers if c.records("ready")]
        (kind,) = rng.choices(["kill", "bus", "storage", "pause"], [5, 1, 1, 1])
        if kind in self._faults or len(ready) < self._plan.listeners:
            return
        if kind == "kill":
            self._kill(rng.choice(ready))
        elif kind == "bus":
            figures.outages += 1
            self._begin(kind, next(self._outages)())
        elif kind == "storage":
            figures.storage_faults += 1
            self._begin(kind, self._backend.storage_fault())
        else:
            figures.pauses += 1
            self._begin(kind, _paused(rng.choice(ready)))

    def _begin(self, kind, fault):
        stack = contextlib.ExitStack()
        stack.enter_context(fault)
        length = self._plan.longest_fault * self._rng.random() ** 2
        self._faults[kind] = time.monotonic() + length, stack

    def _end_faults(self, now):
        for kind, (end, stack) in list(self._faults.items()):
            if end <= now:
                del self._faults[kind]
                stack.close()

    def _kill(self, child):
        if child.running:
            self.figures.kills += bool(child.records("ready"))
            child.kill()
            (self._listeners if child in self._listeners else self._publishers).remove(child)

    def _bury_crashed(self):
        for children in (self._listeners, self._publishers):
            for child in [child for child in children if not child.running]:
                self.figures.crashes += 1
                print(f"A process crashed:\n{child.log[-3000:]}")
                children.remove(child)

    def _replace_the_dead(self):
        self._bury_crashed()
        plan = self._plan
        while len(self._listeners) < plan.listeners:
            self._start_listener()
        while len(self._publishers) < plan.publishers:
            publisher = self._processes.start(
                programs.publish,
                seed=self._rng.getrandbits(48),
                delays=self._waits,
                largest_call=plan.largest_call,
                longest_wait_in_queue=plan.short_wait,
            )
            self._publishers.append(publisher)

    def _start_listener(self):
        lease = self._rng.choice(self._waits)
        listener = self._processes.start(
            programs.listen, lease=lease, longest_wait_in_queue=self._plan.short_wait
        )
        self._listeners.append(listener)

    def _wait_for_the_rest(self):
        """Give the acknowledged items that are neither handled nor dead when patience ends."""
        deadline = time.monotonic() + self._plan.patience
        left = self._acknowledged() - self._lost
        while time.monotonic() < deadline:
            left = left.difference(self._processes.records("handled"), self._dead())
            if not left and self._duplicates_have_run():
                break
            time.sleep(0.5)
        return left

    def _duplicates_have_run(self):
        if not any(self._admin.depth(queue).messages for queue in programs.QUEUES):
            return True
        # An item that was never acknowledged may be left with no trigger.
        return all(child.is_asleep() for child in self._listeners if child.running)

    def _acknowledged(self):
        return set(itertools.chain.from_iterable(self._processes.records("acknowledged")))

    def _dead(self):
        """The keys of the dead letters that still hold their item."""
        keys = set()
        for queue in programs.QUEUES:
            if ids := [letter.id for letter in self._admin.dead_letters(queue)]:
                letters = self._admin.dead_letters(queue, ids)
                keys |= {queue.codec.decode(letter.body).key for letter in letters if letter.body}
        return keys


@contextlib.contextmanager
def _paused(child):
    child.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        child.signal(signal.SIGCONT)
