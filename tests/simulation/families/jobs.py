"""Jobs: exact counts, a `then` that always follows, one run for each id, and nothing left over.

A run has three parts. Jobs are submitted under faults, and must all have ended by `_ENDED_BY` with
no help. Their dead letters are then redriven, after which every item must count as done. Last, one
more job tells the listeners that there are old ones to clear out.
"""

import asyncio
import contextlib
import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from listener import Defer, Delivery, Listener, Reject, Retry
from listener import jobs as listener_jobs
from listener.leased_message import LeasedMessage
from pubsub import AsyncAdmin, PublishError, Queue, wire
from pubsub.errors import JobCancelled, JobFailed, JobNotFound
from pubsub.jobs import publisher as jobs_publisher
from pubsub.jobs.state import Head, JobRecord, JobStatus
from pubsub.jobs.store import MAX_RESULT_BYTES_IN_ROW, JobRows, JobStore
from pubsub.stores.base import Message
from tests.simulation.family import Family
from tests.simulation.faults import PAUSES, Fault, near, random_fault
from triggers.errors import Unavailable

_OUTPUTS, _ENDED = Queue("outputs", str), Queue("ended", JobStatus)
_LEASE = 10
_ENDED_BY, _REDRIVEN_BY, _KEEP = 2000, 2300, 2600
_SETTLES_WITHIN = 100
_KEEP_LEASES = ("calm", "submitters killed", "lost answers")
_KINDS = (*_KEEP_LEASES, "enders killed", "frozen", "checkers killed", *["faults"] * 3)
_NATURES = ("quick", "quick", "quick", "slow", "long", "flaky", "deferring", "rejected")


def repeats_are_counted(patch):
    finish = JobRecord.finish

    def count_again(record, submission, masks, **options):
        if not (is_news := finish(record, submission, masks, **options)) and not record.head.single:
            record.head.done += sum(mask.bit_count() for mask in masks.values())
        return is_news

    patch(JobRecord, "finish", count_again)


def dead_items_are_not_counted(patch):
    finish = JobRecord.finish

    def only_done(record, submission, masks, dead_because=None):
        return dead_because is None and finish(record, submission, masks)

    patch(JobRecord, "finish", only_done)


def a_dead_submitter_is_waited_for(patch):
    patch(listener_jobs, "_check_publisher", lambda record, now: listener_jobs._CHECKED)


def only_the_process_that_ends_a_job_sends_then(patch):
    commit = JobRows._commit

    async def without_old_debts(rows, changes):
        if not (has_ended := await commit(rows, changes)) and rows.head:
            rows.head.then_sent = True
        return has_ended

    patch(JobRows, "_commit", without_old_debts)


def then_has_a_new_id_each_time(patch):
    send_then = JobStore.send_then

    async def with_new_id(store, head):
        await send_then(store, head.model_copy(update={"id": f"{head.id} {head.ended}"}))

    patch(JobStore, "send_then", with_new_id)


def items_are_counted_before_their_outputs(patch):
    publish_outputs = LeasedMessage._publish_outputs

    async def count_first(message, indexes):
        if message.feature and not message.progress.outcomes:
            await message.feature.before_settle(message, indexes, [])
        await publish_outputs(message, indexes)

    patch(LeasedMessage, "_publish_outputs", count_first)


def another_submission_runs_too(patch):
    claim = JobRecord.claim

    def as_the_first(record, submission, masks):
        return claim(record, record.head.submissions[0], masks)

    patch(JobRecord, "claim", as_the_first)


def the_result_is_not_kept(patch):
    patch(listener_jobs._SingleRun, "on_result", lambda run, result: None)


def a_cancel_is_ignored(patch):
    patch(listener_jobs.Jobs, "_cancel_messages", lambda *args: None)


def nothing_is_cleared_out(patch):
    patch(listener_jobs.Jobs, "_plan_clearing", lambda *args: None)


def old_jobs_are_polled_for(patch):
    clear_expired = JobStore.clear_expired

    async def every_two_minutes(store):
        return min(await clear_expired(store), 120)

    patch(JobStore, "clear_expired", every_two_minutes)


@dataclass
class _Job:
    """An item is named "<the job's id> <position> <nature>"."""

    id: str
    items: list[str]
    is_single: bool
    options: dict = field(default_factory=dict)
    seconds_between_items: float = 0
    is_acknowledged: bool = False
    head: Head | None = None
    """As it was last stored."""
    endings: list[JobStatus] = field(default_factory=list)
    """Every status that it has had since it first ended."""
    told: list[JobStatus] = field(default_factory=list)
    """What the handler of `then` has been given."""
    cancelled_at: float = math.inf

    def problem(self):
        if not self.head:
            return "is unknown" if self.is_acknowledged else None
        if self.head.ended is None:
            return "has not ended"
        # The news that a load was given up does not stand in for that of its real end.
        is_told = any(_is_given_up(told) == self.head.abandoned for told in self.told)
        return None if self.is_single or is_told else "has had no `then`"


def _is_given_up(status):
    return status.reason.startswith("its publisher stopped")


def _result_of(item):
    return item.upper() + "!" * MAX_RESULT_BYTES_IN_ROW * item.endswith("slow")


class JobsFamily(Family):
    seeds = range(12)
    broken_rules: ClassVar = {
        repeats_are_counted: "miscounted",
        dead_items_are_not_counted: "stranded",
        a_dead_submitter_is_waited_for: "stranded",
        only_the_process_that_ends_a_job_sends_then: "stranded",
        then_has_a_new_id_each_time: "wrong then",
        items_are_counted_before_their_outputs: "early",
        another_submission_runs_too: "ran twice",
        the_result_is_not_kept: "wrong result",
        a_cancel_is_ignored: "not cancelled",
        nothing_is_cleared_out: "stranded",
        old_jobs_are_polled_for: "not idle",
    }

    def __init__(self, world, rng):
        super().__init__(world, rng)
        jobs_publisher._waiters.clear()  # Killed processes would keep earlier runs in memory.
        self._rng, self._kind = rng, _KINDS[world.seed % len(_KINDS)]
        self._loads = Queue("loads", str, shards=rng.choice((1, 1, 2)))
        self._singles = Queue("singles", str, result=str)
        self._jobs, self._rows = {}, set()
        self._runs, self._successes = Counter(), Counter()
        self._outputs, self._dead, self._checks, self._has_check = set(), set(), set(), {}
        self._active_at, self._busy_at, self._kills_left = 0, 0, 4
        self._clients, self._moments = [], []
        self._is_mended, self._was_given_up = False, {}
        self._check_kills_left = 2 if world.seed % 2 else 20
        """Twenty are enough to make a dead letter of the check on a load's publisher."""
        world.network.latency = rng.choice((0.002, 0.02, 0.02, 0.2))
        world.loop.can_be_suspended = False
        world.note(None, self._kind)

        listeners = [f"L{n + 1}" for n in range(rng.randint(1, 3))]
        for name in listeners:
            make = functools.partial(self._make_listener, rng.choice((1, 4, 16)))
            world.add_listener(name, make)
        self._plan(self._draw_load("load0"), rng.uniform(1, 10))
        for n in range(1, rng.randint(2, 4)):
            draw = rng.choice((self._draw_load, self._draw_single, self._draw_single))
            self._plan(draw(f"job{n}"), rng.uniform(1, 20))
        if self._kind == "calm":  # This one is sure to be running when it is cancelled.
            job = self._jobs["running"] = _Job("running", ["running 0 endless"], True)
            self._add_client(functools.partial(self._submit, job), 50)
            self._add_client(functools.partial(self._cancel, job), 55)
        self._add_faults(listeners)
        # `World.schedule` would check on the run every few seconds until then, which is slow.
        world.loop.outside(_ENDED_BY, self._redrive_once_ended)
        world.loop.outside(_REDRIVEN_BY, self._check_final_counts)

    # The scenario

    def _draw_load(self, id):
        rng = self._rng
        size = rng.choice((3, 6, 12) if id == "load0" else (0, 1, 3, 3))
        items = [f"{id} {n} {rng.choice(_NATURES)}" for n in range(size)]
        options = {"then": _ENDED, "pack": rng.random() < 0.7}
        return _Job(id, items, False, options, rng.choice((0, 0, 0.3, 2)))

    def _draw_single(self, id):
        return _Job(id, [f"{id} 0 {self._rng.choice(_NATURES)}"], True)

    def _plan(self, job, at):
        rng = self._rng
        self._jobs[job.id] = job
        job.options["delay"] = delay = rng.choice((0, 0, 0, 0, 5, 90))
        self._moments += [at, at, at + delay, at + delay + jobs_publisher.ABANDONED_AFTER]
        first = self._add_client(functools.partial(self._submit, job), at)
        if self._kind in ("submitters killed", "faults") and rng.random() < 0.7:
            self._add_fault(Fault(at + 1e-4, "kill", first, 0, steps=rng.randint(1, 150)))
        if self._kind == "frozen" and job.id == "load0":
            self._freeze_submitter(job, first, at)
        elif self._kind == "checkers killed" and job.id == "load0":
            job.seconds_between_items = 20
            self._add_fault(Fault(at + 5, "kill", first, 0))
        else:
            for _ in range(rng.choice((1, 3) if self._kind == "calm" else (0, 1, 1, 3))):
                later = rng.choice((0, 0, 0, 0.05, 0.05, 3, 30, 450))
                self._add_client(functools.partial(self._submit, job), at + later * rng.random())
        if job.is_single:
            self._add_client(functools.partial(self._await_result, job), near(rng, at + 1))
        if job.items and job.seconds_between_items < 20 and rng.random() < 0.2:
            job.items[-1] = f"{job.id} {len(job.items) - 1} endless"
            self._moments.append(cancel_at := near(rng, at))
            self._add_client(functools.partial(self._cancel, job), cancel_at)
        elif rng.random() < 0.2:
            self._add_client(self._redrive, near(rng, at + delay + 2), make=AsyncAdmin)

    def _freeze_submitter(self, job, name, at):
        """It is frozen until its load is given up. It then goes on, and may die after all."""
        rng, job.seconds_between_items = self._rng, 20
        self._add_fault(Fault(at + 5, rng.choice(PAUSES), name, 480))
        if rng.random() < 0.6:
            self._add_fault(Fault(at + 485 + rng.uniform(0.5, 70), "kill", name, 0))

    def _add_client(self, program, at, may_fail=True, **options):
        name = f"P{len(self._clients)}" if may_fail else f"steady {at}"
        self._clients += [name] * may_fail
        self.world.add_client(name, program, at=at, then="closes", **options)
        return name

    def _add_faults(self, listeners):
        rng = self._rng
        if self._kind == "lost answers":
            self._add_fault(Fault(0, "unanswered", None, 150, 0.6, only="records commit"))
            self._add_fault(Fault(0, "unanswered", None, 150, 0.3, only="put singles"))
        for _ in range(rng.randint(2, 7) if self._kind == "faults" else 0):
            at = near(rng, rng.choice(self._moments))
            fault = random_fault(rng, at, listeners, self._clients)
            self._add_fault(fault._replace(only=rng.choice(("", "", "records", "put"))))

    def _add_fault(self, fault):
        self.world.loop.can_be_suspended |= fault.kind in PAUSES
        self._busy_at = max(self._busy_at, self.world.loop.now + fault.at + fault.lasts)
        self.world.add_fault(fault)

    # What the clients do

    def _queue_of(self, job):
        return self._singles if job.is_single else self._loads

    async def _submit(self, job, process, publisher):
        async def items():
            for item in job.items:
                yield item
                await asyncio.sleep(job.seconds_between_items)

        options = {"id": job.id, "keep": _KEEP, **job.options}
        with contextlib.suppress(PublishError):
            if job.is_single:
                await publisher.submit(self._singles, job.items[0], **options)
            else:
                source = items() if job.seconds_between_items else job.items
                await publisher.submit_many(self._loads, source, **options)
            job.is_acknowledged = True
            self.world.note(process, f"has submitted {job.id}")

    async def _await_result(self, job, process, publisher):
        [item] = job.items
        try:
            result = await publisher.job(self._singles, job.id).result(timeout=_ENDED_BY / 2)
        except (JobNotFound, Unavailable, TimeoutError):
            return
        except JobCancelled:
            is_right = job.cancelled_at < math.inf
        except JobFailed as error:
            is_right = item in self._dead and error.reason
        else:
            is_right = self._successes[item] and result == _result_of(item)
        self.world.tally["results"] += 1
        if not is_right:
            self.world.violate("wrong result", f"{process.name} was misled about {item}")

    async def _cancel(self, job, process, publisher):
        self._note_activity()
        with contextlib.suppress(JobNotFound, Unavailable, PublishError):
            await publisher.job(self._queue_of(job), job.id).cancel()

    async def _redrive(self, process, admin):
        for queue in self._loads, self._singles:
            with contextlib.suppress(Unavailable, PublishError):
                await admin.redrive(queue)

    def _redrive_once_ended(self):
        if problems := self._problems():
            self.world.violate("stranded", ", ".join(problems))
        self._is_mended = True
        self._add_client(self._redrive, 0, may_fail=False, make=AsyncAdmin)

    # What the listeners do

    def _make_listener(self, concurrency, process, **settings):
        app = Listener(max_idle=1, min_interval=1, **settings)
        options = {"concurrency": concurrency, "lease": _LEASE, "retry_delay": 2}

        @app.on(self._loads, output=_OUTPUTS, **options)
        async def make_output(item: str):
            await self._work_on(process, item)
            return item

        @app.on(self._singles, **options)
        async def give_result(item: str, delivery: Delivery):
            delivery.report_progress(0.5)
            await self._work_on(process, item)
            return _result_of(item)

        @app.on(_ENDED, **options)
        async def note_end(status: JobStatus):
            self._jobs[status.id].told.append(status)

        return app

    async def _work_on(self, process, item):
        id, _, nature = item.split()
        self.world.note(process, f"starts {item}")
        self._runs[item] += 1
        is_first = self._runs[item] == 1
        while nature == "endless" and self.world.loop.now < 200:
            self._check_not_cancelled(self._jobs[id], item)
            await asyncio.sleep(20)
        self._check_not_cancelled(self._jobs[id], item)
        await asyncio.sleep({"slow": 0.7, "long": 1.5 * _LEASE}.get(nature, 0))
        if nature == "rejected" and not self._is_mended:
            raise Reject("as planned")
        if nature == "flaky" and is_first:
            raise Retry(after=self._rng.choice((1, 80)))
        if nature == "deferring" and is_first:
            raise Defer(self._rng.choice((1, 80)))
        self._successes[item] += 1
        if self._successes[item] > 1 and self._kind in _KEEP_LEASES:
            self.world.violate("ran twice", item)

    def _check_not_cancelled(self, job, item):
        known_at = max(job.cancelled_at, self._faults_end())
        if self.world.loop.now > known_at + 35:
            self.world.violate("not cancelled", f"{item} runs")

    def _faults_end(self):
        """Only the kind "faults" can keep a listener from hearing of a cancel."""
        return self._busy_at if self._kind == "faults" else 0

    # What happens in storage

    def on_put(self, queue, message_id, text):
        self._note_activity()
        pack = wire.decode(Message(message_id, text, "", 0, 0))
        if queue == _OUTPUTS.name:
            self._outputs.update(map(_OUTPUTS.codec.decode, pack.bodies))
        elif queue == _ENDED.name:
            self._check_then(pack.ids[0], _ENDED.codec.decode(pack.bodies[0]))
        elif pack.job.kind == "check":
            self._checks.add(message_id)
            self.world.tally["checks that died"] += bool(pack.death)
        elif pack.death:
            self._dead.update(map(self._loads.codec.decode, pack.bodies))

    def on_lease(self, process, message_id):
        self._note_activity()

    def on_receive(self, process, message_id):
        self._has_check[process] = message_id in self._checks

    def on_update(self, message_id, seconds, text):
        self._note_activity()

    def on_commit(self, process, partition, writes):
        self._note_activity()
        for write in writes:
            if partition.startswith("jobs:"):
                change = self._rows.discard if write.data is None else self._rows.add
                change(f"{partition} {write.key}")
            elif write.key.startswith("timer:"):  # An alarm goes off even if its timer is deleted.
                self._note_activity(int(write.key.split(":")[1]) / 1000 - self.world.loop.epoch)
            if write.key.startswith("job:") and write.data:
                self._on_head(process, Head.model_validate_json(write.data))

    def _on_head(self, process, head):
        job, now = self._jobs[head.id], self.world.loop.now
        is_the_end = head.ended is not None and not (job.head and job.head.ended)
        job.head, status = head, head.status()
        self.world.note(process, f"stores {status}")
        if head.cancelled:
            job.cancelled_at = min(job.cancelled_at, now)
        if status.has_ended:
            job.endings.append(status)
        self._check_counts(job, status)
        if is_the_end:
            self.world.tally[f"jobs {'given up' if head.abandoned else status.state}"] += 1
        odds = {"enders killed": is_the_end and not job.is_single, "faults": 0.1}.get(self._kind, 0)
        if self._kills_left and now < 400 and self._rng.random() < odds:
            self._kills_left -= 1
            steps = 0 if self.world.seed % 2 else self._rng.randint(1, 12)
            self._add_fault(Fault(0, "kill", process.name, 3, steps=steps))

    def _note_activity(self, until=0):
        self._active_at = max(self._active_at, self.world.loop.now, until)

    # The promises

    def _check_counts(self, job, status):
        succeeded = [item for item in job.items if self._successes[item]]
        dead = self._dead.intersection(job.items)
        finished = status.done + status.dead
        is_whole = status.state in ("done", "failed") and not _is_given_up(status)
        if (
            not 0 <= status.done <= len(succeeded)
            or not 0 <= status.dead <= len(dead)
            or finished > len(dead.union(succeeded))
            or (is_whole and not finished == status.total == len(job.items))
        ):
            self.world.violate("miscounted", f"{status}, with {succeeded} and dead {sorted(dead)}")
        if not job.is_single and status.done > len(self._outputs.intersection(job.items)):
            self.world.violate("early", f"{status} counts items whose outputs are not stored")

    def _check_then(self, id, status):
        job = self._jobs.get(status.id)
        ends = range(2, job.head.reopened + 2) if job and job.head else ()
        ids = [f"{self._loads.name}{end}/{status.id}" for end in ("", *(f"#{n}" for n in ends))]
        if not job or id not in ids or status not in job.endings:
            self.world.violate("wrong then", f"{status} has the id {id!r}")
        elif self._was_given_up.setdefault(id, _is_given_up(status)) != _is_given_up(status):
            self.world.violate("wrong then", f"{status} has the id {id!r} of an earlier end")

    def _check_final_counts(self):
        for job in self._jobs.values():
            if (head := job.head) and not head.cancelled:
                ran = sum(bool(self._successes[item]) for item in job.items)
                total = ran if head.abandoned else len(job.items)
                # A frozen submitter stores more items after its load was given up.
                if self._kind != "frozen" and head.abandoned and job.told[-1].total != head.claimed:
                    self.world.violate("early", f"{job.told[-1]} leaves out stored items")
                if (head.status().total, head.done, head.dead) != (total, total, 0):
                    self.world.violate("miscounted", f"{head.status()} after {ran} have succeeded")
        for job in _Job("last1", ["last1 0 quick"], True), _Job("last2", ["last2 0 quick"], False):
            self._jobs[job.id], job.options = job, {} if job.is_single else {"then": _ENDED}
            self._add_client(functools.partial(self._submit, job), 0, may_fail=False)

    def _problems(self):
        return [f"{job.id} {problem}" for job in self._jobs.values() if (problem := job.problem())]

    def unfinished(self):
        last_jobs = ["the last jobs"] * (self.world.loop.now <= _REDRIVEN_BY)
        return self._problems() + sorted(self._rows) + last_jobs

    def timeout(self):
        return _KEEP + 1000

    def on_listener_request(self, process, verb, name):
        """A listener that clears out jobs reports itself awake, so the world cannot judge it."""
        now = self.world.loop.now
        asks_about_load = self._has_check.get(process) and name == f"jobs:{self._loads.name}"
        if self._kind == "checkers killed" and asks_about_load and self._check_kills_left:
            self._check_kills_left, self._has_check[process] = self._check_kills_left - 1, False
            self._add_fault(Fault(0, "kill", process.name, 1))
        may_clear = _KEEP < now < _REDRIVEN_BY + _KEEP + _SETTLES_WITHIN or (
            now > _KEEP and self._rows
        )
        is_quiet = now > max(self._active_at, self._busy_at) + _SETTLES_WITHIN
        if is_quiet and not may_clear and verb.startswith("records"):
            self.world.violate("not idle", f"{process.name} asks to {verb} {name} with nothing due")


FAMILY = JobsFamily
