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
from collections import Counter, defaultdict
from dataclasses import dataclass
from unittest.mock import patch

from pubsub import Admin, Publisher
from pubsub.errors import JobFailed, JobNotFound
from pubsub.jobs.state import JobStatus
from tests.chaos import checks, programs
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
    jobs: int = 0
    loads_given_up: int = 0
    """Those whose publisher was killed midway."""
    lost: int = 0
    stranded: int = 0
    """These two count items, and also jobs that do not end or whose `then` does not follow."""
    dead_letters: int = 0
    duplicates: int = 0
    crashes: int = 0
    """Processes that ended without being killed."""
    overlaps: int = 0
    """Items that a process started while it ran another with the same `serial_by` key."""
    wrong_jobs: int = 0
    """Jobs with a wrong count, result or `then`."""
    over_limit: int = 0
    key_overlaps: int = 0
    """These two count runs that began with no room, although no lease can have been lost."""
    overtaken: int = 0
    """Items that started before an earlier one of their key had finished."""
    unused_handlers: int = 0
    """Kinds of handler that have handled nothing, and so have not been judged."""
    longest_recovery: float = 0

    @property
    def passed(self):
        broken = [self.lost, self.stranded, self.crashes, self.overlaps, self.unused_handlers]
        broken += [self.wrong_jobs, self.over_limit, self.key_overlaps, self.overtaken]
        return self.timers_fired > 0 and not any(broken)


def run(plan, folder, on_round=lambda figures: None):
    rng = random.Random(plan.seed)
    with (
        BACKENDS[plan.backend](folder, rng) as backend,
        patch.dict(os.environ, backend.env),
        Admin() as admin,
        Publisher() as publisher,
        Processes(folder) as processes,
    ):
        chaos = Chaos(plan, backend, processes, admin, publisher, rng)
        for number in range(1, plan.rounds + 1):
            chaos.storm(share=number / plan.rounds)
            chaos.judge()
            on_round(chaos.figures)
        return chaos.figures


class Chaos:
    def __init__(self, plan, backend, processes, admin, publisher, rng):
        self._plan, self._backend, self._rng = plan, backend, rng
        self._processes, self._admin, self._publisher = processes, admin, publisher
        self._listeners, self._publishers = [], []
        self._faults = {}  # One of each kind at a time, with when it ends.
        self._outages = itertools.cycle(backend.bus_outages)
        self._waits = [plan.short_wait, plan.long_wait]
        self._lost, self._cut_offs = set(), []
        self._statuses, self._judged_jobs = {}, set()
        """A job's status is kept once it has ended, or as None if the job was never stored."""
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
        self._judge_jobs(runs.keys())
        self._judge_runs()
        used = {name.partition("/")[0] for name in runs}
        figures.unused_handlers = sum(queue.name not in used for queue in programs.BUSY_QUEUES)
        self._bury_crashed()

    def _judge_jobs(self, handled):
        figures, dead, thens = self.figures, self._dead(), self._thens()
        acknowledged = self._acknowledged()
        for id, names in self._jobs().items():
            if not (status := self._statuses.get(id)) or id in self._judged_jobs:
                continue
            self._judged_jobs.add(id)
            figures.jobs += 1
            figures.loads_given_up += checks.is_given_up(status)
            is_right = checks.counts_are_right(status, names, id in acknowledged, handled, dead)
            if _queue_of(id) is programs.singles:
                is_right &= self._result_of(id) == (id if status.done else None)
            for then_id, told in thens[id]:
                is_right &= then_id == f"{programs.loads.name}/{id}"
                is_right &= checks.counts_are_right(told, names, False, handled, dead)
            if not is_right:
                figures.wrong_jobs += 1
                print(f"A job of {len(names)} items is wrong: {status}, then {thens[id]}")

    def _judge_runs(self):
        figures, by_queue = self.figures, defaultdict(list)
        for run in map(checks.Run._make, self._processes.records("ran")):
            by_queue[_queue_of(run.name)].append(run)
        limited, keyed = by_queue[programs.limited], by_queue[programs.keyed]
        over_limit = checks.over_limit(limited, programs.PERMITS, self._cut_offs)
        overlaps = checks.key_overlaps(keyed, self._cut_offs)
        overtaken = checks.overtaken(keyed, self._processes.records("ordered"), self._dead())
        figures.over_limit, figures.key_overlaps = len(over_limit), len(overlaps)
        figures.overtaken = len(overtaken)
        for run in over_limit[:3] + overlaps[:3] + overtaken[:3]:
            print(f"It should have waited: {run}")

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
            self._begin(kind, self._cutting_off(None, self._backend.storage_fault()))
        else:
            figures.pauses += 1
            child = rng.choice(ready)
            pid = None if self._backend.shares_a_lock else child.process.pid
            self._begin(kind, self._cutting_off(pid, _paused(child)))

    @contextlib.contextmanager
    def _cutting_off(self, pid, fault):
        began = time.monotonic()
        with fault:
            yield
        self._cut_offs.append(checks.CutOff(pid, began, time.monotonic()))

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
        """Give the acknowledged items and the jobs that have not finished when patience ends."""
        deadline = time.monotonic() + self._plan.patience
        left, jobs = self._acknowledged() - self._lost, self._jobs()
        open_jobs = {id for id in jobs if f"the end of {id}" not in self._lost}
        while time.monotonic() < deadline:
            left = left.difference(self._processes.records("handled"), self._dead())
            if not left:
                open_jobs = self._still_open(open_jobs)
            if not (left or open_jobs) and self._duplicates_have_run():
                break
            time.sleep(0.5)
        return left | {f"the end of {id}" for id in self._still_open(open_jobs)}

    def _still_open(self, ids):
        """Those of these jobs that have not ended, or whose `then` has not been handled."""
        thens, acknowledged, still_open = self._thens(), self._acknowledged(), set()
        for id in ids - self._statuses.keys():
            try:
                status = self._publisher.job(_queue_of(id), id).status()
            except JobNotFound:
                status, is_over = None, id not in acknowledged
            else:
                told = {checks.is_given_up(told) for _, told in thens[id]}
                is_told = _queue_of(id) is programs.singles or checks.is_given_up(status) in told
                is_over = status.has_ended and is_told
            if is_over:
                self._statuses[id] = status
            else:
                still_open.add(id)
        return still_open

    def _jobs(self):
        """The names of each job's items. The first is also the job's id."""
        calls = self._processes.records("submitting") + self._processes.records("acknowledged")
        queues = programs.loads, programs.singles
        return {names[0]: names for names in calls if _queue_of(names[0]) in queues}

    def _thens(self):
        thens = defaultdict(list)
        for id, status in self._processes.records("then"):
            thens[status["id"]].append((id, JobStatus(**status)))
        return thens

    def _result_of(self, id):
        with contextlib.suppress(JobFailed):
            return self._publisher.job(programs.singles, id).result(timeout=0)

    def _duplicates_have_run(self):
        if not any(self._admin.depth(queue).messages for queue in programs.QUEUES):
            return True
        # An item that was never acknowledged may be left with no trigger.
        return all(child.is_asleep() for child in self._listeners if child.running)

    def _acknowledged(self):
        return set(itertools.chain.from_iterable(self._processes.records("acknowledged")))

    def _dead(self):
        """The names of the dead letters that still hold their item."""
        names = set()
        for queue in programs.QUEUES:
            if ids := [letter.id for letter in self._admin.dead_letters(queue)]:
                letters = self._admin.dead_letters(queue, ids)
                names |= {queue.codec.decode(letter.body).name for letter in letters if letter.body}
        return names


def _queue_of(name):
    return next(queue for queue in programs.QUEUES if name.startswith(f"{queue.name}/"))


@contextlib.contextmanager
def _paused(child):
    child.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        child.signal(signal.SIGCONT)
