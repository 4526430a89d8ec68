"""Runs processes against faulty storage and a faulty bus, and holds them to the promises."""

import contextlib
import logging
import math
import random
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from pubsub import AsyncPublisher
from pubsub.cover import ITEMS_PER_SHARD
from tests.simulation.bus import FaultyBus
from tests.simulation.faults import PAUSES, PROCESS_FAULTS
from tests.simulation.loop import Process, ProcessLoop
from tests.simulation.network import Network
from tests.simulation.storage import FaultyStorage, StorageService
from triggers._runtime import backoff
from triggers.bus import TRIGGER_LIFE
from triggers.events import MAX_COVER

_TICK = 2
_OLD_SHARE = 0.2
_QUIET = 2 * TRIGGER_LIFE
_PAUSE_NOTICED_WITHIN = TRIGGER_LIFE / 8
_LAST_AWAIT_WITHIN = 5


class Result(NamedTuple):
    family: str
    seed: int
    violation: str | None
    """Starts with its kind, such as "not idle", "stranded" or "lost"."""
    trace: list[str]
    tally: Counter

    def __str__(self):
        summary = f"{self.family} seed {self.seed}: {self.violation or 'no violation'}"
        replay = f"python -m tests.simulation --family {self.family} --seed {self.seed}"
        return "\n".join([*self.trace, summary, f"Replay with: {replay}"])


class World:
    """One run. A `Family` says who runs and what goes wrong; `network.latency` is its to set."""

    def __init__(self, family_name, seed):
        self._family_name, self.seed = family_name, seed
        self.loop = ProcessLoop()
        self.network = Network(self.loop, random.Random(f"network {seed}"), self.note)
        self.storage = StorageService(self.loop, self.note)
        self.tally = Counter()
        self.max_skew = 300
        """Each process's wall clock is up to this many seconds from that of storage."""
        self.items_per_shard = random.Random(f"shards {seed}").choice((0.1, 1, 2, ITEMS_PER_SHARD))
        """A scenario has few items, which would otherwise all stay on the first shard."""
        self.running = {}
        """The live process of each name."""
        self.sleeper_is_alone = False
        self._result, self._trace = self.loop.create_future(), []
        self._skews = random.Random(f"clocks {seed}")
        self._topic = {}
        self._listener_makers, self._restarting = {}, set()
        self._programs = {}
        """The `Listener` or the client of each process."""
        self._calls_under_way = Counter()
        self._calm_at = 0.0
        """When the last fault or client's call ends."""
        self._timeout, self._asleep_since = 0.0, math.inf
        self.loop.set_exception_handler(
            lambda loop, about: self.violate("error", repr(about.get("exception") or about))
        )

    def run(self, make_family):
        backoff.rng.seed(self.seed)
        with (
            _logging_to(self),
            _seeded_ids(self.seed),
            patch("pubsub.cover.ITEMS_PER_SHARD", self.items_per_shard),
            contextlib.closing(self.loop),
        ):
            self.family = self.storage.observer = make_family(self, random.Random(self.seed))
            self.loop.outside(0, self._check_progress)
            self.loop.run_until_complete(self._result)
        backoff.rng.seed()
        return self._result.result()

    # Setting up a scenario

    def add_listener(self, name, make, *, at=0, restarts=True):
        """`make(process, storage=, bus=)` gives the `Listener`, at each start."""
        self._listener_makers[name] = make
        if restarts:
            self._restarting.add(name)
        self.schedule(at, self._start_listener, name)

    def add_client(self, name, program, *, at, then="lives", make=AsyncPublisher):
        """Await `program(process, client)` in the process of this name, starting one if need be.

        `make(storage=, bus=)` gives its client. Then the process "lives", "dies" or "closes".
        """
        self.schedule(at, self._call_client, name, program, then, make)

    def add_fault(self, fault):
        self.schedule(fault.at, self._inject, fault)

    def schedule(self, delay, action, *args):
        """Disturb the run later, from outside all processes. It does not end before that."""

        def act():
            self.check_sleepers()
            if not self.sleeper_is_alone:
                action(*args)

        self._calm_at = max(self._calm_at, self.loop.now + delay)
        self.loop.outside(delay, act)

    # While it runs

    def note(self, process, text):
        if not self._result.done():
            self._trace.append(f"{self.loop.now:9.3f} {process.name if process else '--'} {text}")

    def violate(self, kind, text):
        self._conclude(f"{kind}: {text}")

    async def crash(self, process, cause):
        """For a handler that kills its listener, which starts again a second later."""
        process.killed_by = cause
        self._kill(process, f"by {cause}")
        self.loop.outside(1, self._start_listener, process.name)
        await self.loop.create_future()

    def check_awake(self, process, action, queue):
        if self._is_asleep(process, queue):
            self.violate("not idle", f"{process.name} {action} while asleep on {queue}")

    def check_sleepers(self):
        """Find a listener that sleeps on promised work with no reason to wake on its way.

        A later publish, a restart or another listener would hide that. So they are all taken
        away, as the promise allows, and the sleeper is left to do the work alone.
        """
        if self.sleeper_is_alone:
            return
        for queue in sorted(self.family.queues_with_work()):
            for process in self._listeners():
                if self._hears_all(process) and self._is_asleep(process, queue):
                    self.note(process, f"sleeps on work in {queue}, and is left alone with it")
                    self.sleeper_is_alone, self._calm_at = True, self.loop.now
                    self.tally["sleepers left alone"] += 1
                    self.network.faults.clear()
                    process.steps_left = math.inf
                    for other in [p for p in self._programs if p is not process]:
                        self._kill(other)
                    return

    def is_served(self, queue):
        """Whether a live listener has a handler for the queue of this name."""
        return any(queue in self._queues_of(process) for process in self._listeners())

    # The promises

    def _check_progress(self):
        self.check_sleepers()
        now = self.loop.now
        if any(process.alive for process in +self._calls_under_way):
            self._calm_at = max(self._calm_at, now)
        states = {
            f"{process.name} on {name}": queue.query_state()
            for process in self._listeners()
            for name, queue in self._queues_of(process).items()
        }
        awake = {who: str(s.state) for who, s in states.items() if s.state != "asleep"}
        for who, state in states.items():
            if state.active_workers and who not in awake:
                self.violate("not idle", f"{who} has a worker while asleep")
        unfinished = self.family.unfinished()
        if now <= self._calm_at + _TICK:
            self._timeout = self.family.timeout()
        overdue = now - self._calm_at - self._timeout
        if unfinished and overdue > 0:
            self.violate("stranded", f"{unfinished} still wait; awake: {awake or 'nobody'}")
        elif awake and overdue > self._timeout:
            self.violate("not idle", f"the work is done, and yet {awake}")
        elif unfinished or awake or now <= self._calm_at:
            self._asleep_since = math.inf
            self.loop.outside(max(_TICK, (now - self._calm_at) / 10), self._check_progress)
        elif self._asleep_since == math.inf:
            self._asleep_since = now
            self.loop.outside(_QUIET, self._check_progress)
        else:
            self.family.check_at_end()
            self._conclude(None)

    def _on_request(self, process, verb, name):
        """`name` is that of a shard, of the dead letters, or of a partition of records."""
        self.tally["requests"] += 1
        if process.name not in self._listener_makers:
            return
        self.family.on_listener_request(process, verb, name)
        queues = self._queues_of(process)
        # A handler of any queue may publish, or use records.
        if not verb.startswith(("put", "create", "records")):
            own = [queue for queue in queues if f"{name}-".startswith(f"{queue}-")]
            queues = [max(own, key=len)] if own else queues
        asleep = all(self._is_asleep(process, queue) for queue in queues)
        if asleep and not self.family.may_request_while_asleep(process, verb, name):
            self.violate("not idle", f"{process.name} asks to {verb} {name} while asleep")

    def _queues_of(self, process):
        return {queue.queue.name: queue for queue in self._programs[process].queues}

    def _is_asleep(self, process, queue):
        if not (listener := self._queues_of(process).get(queue)):
            return False
        state = listener.query_state()
        return state.state == "asleep" and state.link == "up"

    def _hears_all(self, process):
        link = self._topic.get(process)
        rested = self.loop.now - process.resumed_at > _PAUSE_NOTICED_WITHIN
        return link and link.connected and not link.on_the_way and rested and not process.paused

    def _conclude(self, violation):
        if not self._result.done():
            tally = Counter(self.tally)
            self._result.set_result(
                Result(self._family_name, self.seed, violation, self._trace, tally)
            )

    # The processes

    def _listeners(self):
        return [p for name, p in self.running.items() if name in self._listener_makers]

    def _spawn(self, name):
        skew = self._skews.uniform(-self.max_skew, self.max_skew)
        self.running[name] = process = Process(name, skew)
        self.note(process, f"starts, with its clock {skew:+.0f} s out")
        storage = FaultyStorage(self.storage, self.network, process, self._on_request)
        is_old = random.Random(f"version {self.seed} {name}").random() < _OLD_SHARE
        bus = FaultyBus(self.network, self._topic, process, is_old=is_old)
        return process, {"storage": storage, "bus": bus}

    def _run_in(self, process, work):
        async def run():
            try:
                await work()
            except Exception as error:
                self.violate("error", f"{process.name} raised {error!r}")

        self.loop.create_task(run(), context=process.context.copy())

    def _start_listener(self, name):
        async def serve():
            await app.serve()
            process.stopped_cleanly = True
            self._kill(process, "after a clean stop")

        if name not in self.running and not self._result.done():
            process, settings = self._spawn(name)
            self._programs[process] = app = self._listener_makers[name](process, **settings)
            self._run_in(process, serve)

    def _call_client(self, name, program, then, make):
        async def call():
            await program(process, self._programs[process])
            self._calls_under_way[process] -= 1
            if then == "dies":
                self._kill(process)
            elif then == "closes" and not self._calls_under_way[process]:
                self._free_name(process)
                await self._programs[process].close()
                self._kill(process, "after closing")

        if name not in self.running:
            process, settings = self._spawn(name)
            self._programs[process] = make(**settings)
        process = self.running[name]
        self._calls_under_way[process] += 1
        self._run_in(process, call)

    def _free_name(self, process):
        if self.running.get(process.name) is process:
            del self.running[process.name]

    def _kill(self, process, how="with no clean-up"):
        if process.alive:
            self.note(process, f"ends {how}")
            process.alive = False
            self._free_name(process)

    # The faults

    def _inject(self, fault):
        if fault.kind in PROCESS_FAULTS:
            process = self.running.get(fault.target)
            if not process or process.paused:
                return
            self._inject_into(process, fault)
        else:
            self.network.faults.append(fault)
            self.schedule(fault.lasts, self.network.faults.remove, fault)
        kind = f"{fault.kind} {fault.only}".strip()
        self.note(None, f"FAULT {kind}: {fault.target or 'all'}, {fault.lasts} s")
        self.tally[f"fault: {kind}"] += 1
        self._calm_at = max(self._calm_at, self.loop.now + fault.lasts + MAX_COVER)

    def _inject_into(self, process, fault):
        def restart():
            if process.name in self._restarting:
                self.schedule(fault.lasts, self._start_listener, process.name)

        def kill():
            if process.alive:
                self._kill(process)
                restart()

        if fault.kind == "kill":
            process.steps_left, process.out_of_steps = fault.steps, kill
            self.schedule(_LAST_AWAIT_WITHIN if fault.steps else 0, kill)
        elif fault.kind == "stop":
            self._free_name(process)
            self.loop.call_soon(self._programs[process].stop, context=process.context)
            restart()
        elif fault.kind in PAUSES:
            self.loop.pause(process, fault.lasts, suspend=fault.kind == "suspend")
        elif link := self._topic.get(process):
            link.sever(fault.lasts, noticed=fault.kind == "drop link")


@contextlib.contextmanager
def _seeded_ids(seed):
    """Ids decide the order of rows, so a run can be replayed only if they repeat."""
    seeded = SimpleNamespace(urandom=random.Random(f"ids {seed}").randbytes)
    with patch("pubsub.packing.os", seeded), patch("pubsub.queue_client.os", seeded):
        yield


@contextlib.contextmanager
def _logging_to(world):
    """The product's log joins the trace. An error that it did not expect is a violation."""

    class ToTrace(logging.Handler):
        def emit(self, record):
            world.note(world.loop.process, f"log: {record.getMessage()}")
            is_dead_letter = hasattr(record, "item_id")  # It carries the handler's own error.
            if record.levelno >= logging.ERROR and record.exc_info and not is_dead_letter:
                world.violate("error", f"{record.getMessage()}: {record.exc_info[1]!r}")

    log = logging.getLogger("wakeq")
    handlers, level, propagate = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [ToTrace()], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)
