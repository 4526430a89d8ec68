"""Plays a scenario, and holds it to the three promises."""

import contextlib
import logging
import math
import random
from collections import Counter
from typing import NamedTuple

from pubsub import AsyncPublisher
from pubsub.stores.embedded import MemoryStorage
from tests.simulation import programs
from tests.simulation.bus import FaultyBus
from tests.simulation.ledger import OUTPUT, Ledger
from tests.simulation.loop import Process, ProcessLoop
from tests.simulation.network import Network
from tests.simulation.scenario import generate
from tests.simulation.storage import FaultyStorage
from triggers._runtime import backoff
from triggers.bus import TRIGGER_LIFE
from triggers.events import MAX_COVER

_TICK = 2
_QUIET = 2 * TRIGGER_LIFE
_PAUSE_NOTICED_WITHIN = TRIGGER_LIFE / 8
_LAST_AWAIT_WITHIN = 5


class Outcome(NamedTuple):
    seed: int
    violation: str | None
    """Starts with its kind, such as "not idle", "stranded" or "lost"."""
    trace: list[str]
    tally: Counter

    def __str__(self):
        verdict = self.violation or "no violation"
        replay = f"Replay with: python -m tests.simulation --seed {self.seed}"
        return "\n".join([*self.trace, f"seed {self.seed}: {verdict}", replay])


def simulate(seed):
    backoff.rng.seed(seed)
    world = World(generate(seed))
    with _logging_to(world), contextlib.closing(world.loop):
        world.loop.run_until_complete(world.verdict)
    backoff.rng.seed()
    return world.verdict.result()


class World:
    def __init__(self, scenario):
        self.scenario, self.loop = scenario, ProcessLoop()
        self.verdict = self.loop.create_future()
        self.ledger = Ledger(scenario, self.violate, self.look_for_sleepers)
        self._trace, self._tally = [str(scenario)], Counter()
        rng = random.Random(f"network {scenario.seed}")
        self._network = Network(self.loop, rng, scenario.latency, self.note)
        self._memory, self._topic = MemoryStorage(), {}
        self._running = {}
        """The live process of each name."""
        self._programs = {}
        """The `Listener` or `AsyncPublisher` of each process."""
        self._publishing = Counter()
        self.cornered = False
        self._calm_at = 0.0
        """When the last fault or publish ends."""
        self._patience = 0.0
        self._asleep_since = math.inf
        self.loop.set_exception_handler(
            lambda loop, about: self.violate("error", repr(about.get("exception") or about))
        )
        for name, plan in scenario.listeners.items():
            self._script(plan.starts_at, self._start_listener, name)
        for publish in scenario.publishes:
            self._script(publish.at, self._publish, publish)
        for fault in scenario.faults:
            self._script(fault.at, self._inflict, fault)
        self.loop.outside(0, self._judge)

    def note(self, process, text):
        if not self.verdict.done():
            self._trace.append(f"{self.loop.now:9.3f} {process.name if process else '--'} {text}")

    def violate(self, kind, text):
        self._conclude(f"{kind}: {text}")

    # The promises

    def check_awake(self, process, deed, queue):
        if self._is_asleep(process, queue):
            self.violate("not idle", f"{process.name} {deed} while asleep on {queue}")

    def look_for_sleepers(self):
        """Corner a listener that sleeps on promised work with no reason to wake on its way.

        A later publish, a restart or another listener would hide that. So they are all taken
        away, as the promise allows, and the sleeper is left to do the work alone.
        """
        if self.cornered:
            return
        for queue in sorted({account.queue for account in self.ledger.owed()}):
            for process in self._listeners():
                if self._hears_all(process) and self._is_asleep(process, queue):
                    self.note(process, f"sleeps on work in {queue}, and is left alone with it")
                    self.cornered, self._calm_at = True, self.loop.now
                    self._network.faults.clear()
                    process.steps_left = math.inf
                    for other in [p for p in self._programs if p is not process]:
                        self._kill(other)
                    return

    def _judge(self):
        self.look_for_sleepers()
        now, listeners = self.loop.now, self._listeners()
        if any(process.alive for process in +self._publishing):
            self._calm_at = max(self._calm_at, now)
        states = {
            f"{process.name} on {state.queue}": state
            for process in listeners
            for state in (queue.query_state() for queue in self._programs[process].queues)
        }
        awake = {who: str(s.state) for who, s in states.items() if s.state != "asleep"}
        for who, state in states.items():
            if state.active_workers and who not in awake:
                self.violate("not idle", f"{who} has a worker while asleep")
        owed = [a.item.name for a in self.ledger.owed() or self.ledger.unannounced()]
        if now <= self._calm_at + _TICK:
            self._patience = self.scenario.patience(self.ledger.copies())
        overdue = now - self._calm_at - self._patience
        if owed and overdue > 0:
            self.violate("stranded", f"{owed} still wait; awake: {awake or 'nobody'}")
        elif awake and overdue > self._patience:
            self.violate("not idle", f"the work is done, and yet {awake}")
        elif owed or awake or now <= self._calm_at:
            self._asleep_since = math.inf
            self.loop.outside(max(_TICK, (now - self._calm_at) / 10), self._judge)
        elif self._asleep_since == math.inf:
            self._asleep_since = now
            self.loop.outside(_QUIET, self._judge)
        else:
            self._conclude(None)

    def _on_request(self, process, verb, shard):
        self._tally["requests"] += 1
        queue = shard.partition("-")[0]
        publishing = queue == OUTPUT and verb.startswith(("put", "create"))
        if process.name in self.scenario.listeners and not publishing:
            self.check_awake(process, f"asks to {verb} {shard}", queue)

    def _is_asleep(self, process, queue):
        state = self._programs[process][programs.declare(queue, 1)].query_state()
        return state.state == "asleep" and state.link == "up"

    def _hears_all(self, process):
        link = self._topic.get(process)
        rested = self.loop.now - process.resumed_at > _PAUSE_NOTICED_WITHIN
        return link and link.connected and not link.on_the_way and rested and not process.paused

    def _conclude(self, violation):
        if not self.verdict.done():
            accounts = self.ledger.accounts.values()
            self._tally.update(
                {
                    "items promised": sum(a.promised for a in accounts),
                    "repeats": sum(max(0, a.handled - 1) for a in accounts),
                    "dead letters": sum(a.dead for a in accounts),
                    "cornered": self.cornered,
                }
            )
            tally = Counter(self._tally)
            self.verdict.set_result(Outcome(self.scenario.seed, violation, self._trace, tally))

    # The processes

    def crash(self, process, item):
        self.ledger.killed_by[process] = item.name
        self._kill(process, f"by {item.name}")
        self.loop.outside(1, self._start_listener, process.name)

    def _listeners(self):
        return [p for name, p in self._running.items() if name in self.scenario.listeners]

    def _script(self, delay, action, *args):
        """Schedule a disturbance."""

        def act():
            self.look_for_sleepers()
            if not self.cornered:
                action(*args)

        self._calm_at = max(self._calm_at, self.loop.now + delay)
        self.loop.outside(delay, act)

    def _spawn(self, name):
        self._running[name] = process = Process(name)
        self.note(process, "starts")
        storage = FaultyStorage(
            *(self._memory, self._network, self.ledger, process),
            lambda verb, shard: self._on_request(process, verb, shard),
        )
        return process, {"storage": storage, "bus": FaultyBus(self._network, self._topic, process)}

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
            self._kill(process, "after a clean stop")

        if name not in self._running and not self.verdict.done():
            process, seams = self._spawn(name)
            self._programs[process] = app = programs.make_listener(self, process, **seams)
            self._run_in(process, serve)

    def _publish(self, plan):
        async def publish():
            await programs.publish(self, process, self._programs[process], plan)
            self._publishing[process] -= 1
            if plan.then == "dies":
                self._kill(process)
            elif plan.then == "closes" and not self._publishing[process]:
                self._retire(process)
                await self._programs[process].close()
                self._kill(process, "after closing")

        if plan.publisher not in self._running:
            process, seams = self._spawn(plan.publisher)
            self._programs[process] = AsyncPublisher(**seams)
        process = self._running[plan.publisher]
        self._publishing[process] += 1
        self._run_in(process, publish)

    def _retire(self, process):
        if self._running.get(process.name) is process:
            del self._running[process.name]

    def _kill(self, process, how="with no clean-up"):
        if process.alive:
            self.note(process, f"ends {how}")
            process.alive = False
            self._retire(process)

    # The faults

    def _inflict(self, fault):
        process, kind = self._running.get(fault.target), fault.kind
        if kind in ("kill", "stop", "drop link", "cut link", "pause", "suspend"):
            if not process or process.paused:
                return
            self._afflict(process, fault)
        else:
            self._network.faults.append(fault)
            self._script(fault.lasts, self._network.faults.remove, fault)
        self.note(None, f"FAULT {kind}: {fault.target or 'all'}, {fault.lasts} s")
        self._tally[f"fault: {kind}"] += 1
        self._calm_at = max(self._calm_at, self.loop.now + fault.lasts + MAX_COVER)

    def _afflict(self, process, fault):
        def restart():
            plan = self.scenario.listeners.get(process.name)
            if plan and plan.restarts:
                self._script(fault.lasts, self._start_listener, process.name)

        def kill():
            if process.alive:
                self._kill(process)
                restart()

        if fault.kind == "kill":
            process.steps_left, process.out_of_steps = fault.steps, kill
            self._script(_LAST_AWAIT_WITHIN if fault.steps else 0, kill)
        elif fault.kind == "stop":
            self._retire(process)
            self.loop.call_soon(self._programs[process].stop, context=process.context)
            restart()
        elif fault.kind in ("pause", "suspend"):
            self.loop.pause(process, fault.lasts, suspend=fault.kind == "suspend")
        elif link := self._topic.get(process):
            link.sever(fault.lasts, noticed=fault.kind == "drop link")


@contextlib.contextmanager
def _logging_to(world):
    """The product's log joins the trace. An error that it did not expect is a violation."""

    class ToTrace(logging.Handler):
        def emit(self, record):
            world.note(world.loop.process, f"log: {record.getMessage()}")
            if record.levelno >= logging.ERROR and record.exc_info:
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
