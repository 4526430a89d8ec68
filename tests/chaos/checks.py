"""Judges what a chaos run has recorded about jobs, limits and keys. No I/O."""

import math
from collections import defaultdict
from typing import NamedTuple


class Run(NamedTuple):
    """One call of a handler. One that was killed is not recorded."""

    name: str
    key: int
    pid: int
    lease: float
    began: float
    ended: float
    failed: bool = False


class CutOff(NamedTuple):
    """A time in which a process was frozen or had no storage. A `pid` of None means all."""

    pid: int | None
    began: float
    ended: float


def is_given_up(status):
    return status.reason.startswith("its publisher stopped")


def counts_are_right(status, names, is_acknowledged, handled, dead):
    """Whether the status of an ended job agrees with what became of its items."""
    finished = status.done + status.dead
    if is_given_up(status):
        adds_up = not is_acknowledged and finished <= status.total <= len(names)
    else:
        adds_up = finished == status.total == len(names)
    return (
        status.has_ended
        and adds_up
        and status.done <= sum(name in handled for name in names)
        and status.dead <= sum(name in dead for name in names)
    )


def over_limit(runs, limit, cut_offs):
    """The runs that began while `limit` others ran, leaving out any that may have had no lease."""
    running, too_many = [], []
    for run in sorted(runs, key=lambda run: run.began):
        if not _may_have_lost_its_lease(run, cut_offs):
            running = [other for other in running if other.ended > run.began] + [run]
            if len(running) > limit:
                too_many.append(run)
    return too_many


def key_overlaps(runs, cut_offs):
    by_key = defaultdict(list)
    for run in runs:
        by_key[run.key].append(run)
    return [run for own in by_key.values() for run in over_limit(own, 1, cut_offs)]


def overtaken(runs, calls, dead):
    """The runs that began before an earlier item of their key had succeeded. Nothing excuses that.

    A call is `(began, returned, [(name, key), ...])`. An item is earlier if it comes first in the
    same call, or if its call had returned when the other's began.
    """
    first_runs, succeeded_at = {}, defaultdict(lambda: math.inf)
    for run in sorted(runs, key=lambda run: run.began):
        first_runs.setdefault(run.name, run)
        if not run.failed:
            succeeded_at[run.name] = min(succeeded_at[run.name], run.ended)
    too_early, earlier_calls = [], defaultdict(list)
    for began, returned, items in sorted(calls):
        free_at = {}
        for name, key in items:
            if key not in free_at:
                times = [time for until, time in earlier_calls[key] if until <= began]
                free_at[key] = max(times, default=0)
            if name in first_runs and first_runs[name].began < free_at[key]:
                too_early.append(first_runs[name])
            if name not in dead:
                free_at[key] = max(free_at[key], succeeded_at[name])
        for key, time in free_at.items():
            earlier_calls[key].append((returned, time))
    return too_early


def _may_have_lost_its_lease(run, cut_offs):
    """A lease is renewed before half of it has gone, so it takes half a lease to lose one."""
    since = run.began - run.lease
    cut_off_for = sum(
        max(0, min(cut.ended, run.ended) - max(cut.began, since))
        for cut in cut_offs
        if cut.pid in (None, run.pid)
    )
    # These handlers are brief, so a long run was frozen too, if only by a busy machine.
    return max(cut_off_for, run.ended - run.began) >= run.lease / 2
