"""Each key's items run in order and one at a time, and no key sticks, whoever dies or pauses."""

import asyncio
import functools
import itertools
from collections import Counter, defaultdict
from typing import ClassVar

from listener import Defer, Listener, Reject, Retry
from listener import keys as taking
from listener.leased_message import LeasedMessage
from listener.rules import turns
from listener.rules.outcome import Action
from pubsub import PublishError, Queue
from pubsub.keys import store, writer
from pubsub.keys.rows import Head
from pubsub.limits import Limit
from pubsub.stores.base import Row
from tests.simulation.family import Family
from tests.simulation.faults import PAUSES, Fault, near, random_fault

_LEASE = 5
_STARTS_WITHIN = 4
_NATURES = ("quick",) * 6 + ("slow", "slow", "long", "flaky", "flaky", "deferring", "rejected")
_LISTENERS, _PUBLISHERS = ["L1", "L2", "L3"], ["P1", "P2"]

_queue = Queue("keyed", str, key=lambda name: name[0])


def a_held_key_is_claimed(patch):
    patch(turns, "wait_to_claim", lambda head, holder, now: 0)


def a_failed_item_lets_the_next_one_run(patch):
    patch(turns.Slice, "_holds_key", lambda slice, result: False)


def only_a_new_key_gets_a_turn(patch):
    append = writer._append

    def without_second_turn(key, packs, needed):
        change = append(key, packs, needed)
        decide = change.decide

        def trusting(head, now):
            update = decide(head, now)
            if head:
                needed.pop(change.name, None)
            return update

        change.decide = trusting
        return change

    patch(writer, "_append", without_second_turn)


def an_append_does_not_defeat_letting_go(patch):
    add = store._Commit.add

    def unconditional(commit, change, update, most_keys):
        fits = add(commit, change, update, most_keys)
        if fits and update.head is None:
            position = commit.heads[change][1]
            commit.writes[position] = commit.writes[position]._replace(expect=None)
        return fits

    patch(store._Commit, "add", unconditional)


def a_replaced_holder_still_records(patch):
    patch(taking.Turn, "_is_holder", lambda turn, head: True)


def a_turn_can_be_a_dead_letter(patch):
    triage = LeasedMessage.triage

    def fatal(message):
        action = triage(message)
        return Action.DEAD if message.is_blamed else action

    patch(LeasedMessage, "triage", fatal)


def a_slice_never_ends(patch):
    patch(turns, "SLICE", 10_000)


class KeysFamily(Family):
    seeds = range(50)
    broken_rules: ClassVar = {
        a_held_key_is_claimed: "overlap",
        a_failed_item_lets_the_next_one_run: "overtaken",
        only_a_new_key_gets_a_turn: "stranded",
        an_append_does_not_defeat_letting_go: "stranded",
        a_replaced_holder_still_records: "stale",
        a_turn_can_be_a_dead_letter: "stranded",
        a_slice_never_ends: "starved",
    }

    def __init__(self, world, rng):
        super().__init__(world, rng)
        self._numbers, self._runs = itertools.count(), Counter()
        self._acknowledged, self._finished, self._before = set(), set(), {}
        self._running = defaultdict(list)
        self._holders = {}
        """Each head as a listener last wrote it, and the process that last claimed it."""
        self._concurrency, self._leases_are_safe = rng.choice((1, 2, 8)), True
        themes = (self._faults, self._faults, self._repeats, self._pauses, self._dying_publisher)
        theme = (*themes, self._killer, self._backlog, self._stream)[world.seed % 8]
        self._options = {}
        if theme in themes[:4]:
            self._options = rng.choice(({}, {}, {}, {"per_key": 2}, {"limit": Limit(rate=2)}))
        self._per_key = self._options.get("per_key", 1)
        world.note(None, f"{theme.__name__}, concurrency {self._concurrency}, {self._options}")
        for name in _LISTENERS[: theme(rng)]:
            world.add_listener(name, self._make_listener)

    # Each theme gives the number of listeners.

    def _faults(self, rng):
        self._leases_are_safe = False
        for at in self._traffic(rng, _NATURES):
            if rng.random() < 0.6:
                self.world.add_fault(random_fault(rng, near(rng, at), _LISTENERS, _PUBLISHERS))
        return rng.randint(1, 3)

    def _repeats(self, rng):
        """Lost answers store a turn twice, and kills leave keys held. Nobody's lease runs out."""
        times = self._traffic(rng, ("slow", "long", "flaky"))
        self.world.add_fault(Fault(0, "unanswered", None, 60, 0.4, only="put"))
        self.world.add_fault(Fault(near(rng, rng.choice(times)), "kill", "L1", 1, steps=20))
        return 3

    def _pauses(self, rng):
        self._leases_are_safe = False
        for at in self._traffic(rng, ("slow", "long", "long"))[::2]:
            pause = Fault(near(rng, at), rng.choice(PAUSES), rng.choice(_LISTENERS), 9)
            self.world.add_fault(pause)
        return 3

    def _dying_publisher(self, rng):
        for n, key in enumerate("abcdef"):
            at = 1 + 12 * n
            self._publish("P1", [self._name(key, "quick")], at=at)
            self.world.add_fault(Fault(at + 0.0001, "kill", "P1", 0, steps=rng.randint(1, 30)))
            self._publish("P2", [self._name(key, "quick")], at=at + 7)
        return 1

    def _killer(self, rng):
        natures = ["quick"] * rng.randint(0, 5) + ["killer", "quick", "flaky"]
        names = [self._name("a", nature) for nature in natures]
        self._publish("P1", [*names, self._name("b", "slow"), self._name("b", "quick")], at=1)
        return rng.randint(1, 2)

    def _backlog(self, rng):
        self._concurrency = 1
        self._publish("P1", [self._name("a", "brief") for _ in range(300)], at=1)
        self._publish("P2", [lone := self._name("b", "quick")], at=(at := rng.uniform(3, 9)))
        self.world.schedule(at + _STARTS_WITHIN, self._check_started, lone)
        return 1

    def _stream(self, rng):
        """Items come just as their key is being let go."""
        at = 1
        for _ in range(25):
            at += rng.uniform(0, 0.2)
            self._publish(rng.choice(_PUBLISHERS), [self._name("a", "quick")], at=at)
        return 2

    def _traffic(self, rng, natures):
        times = sorted(rng.uniform(1, 25) for _ in range(rng.randint(4, 9)))
        for at in times:
            count = rng.choice((1, 1, 3, 6))
            names = [self._name(rng.choice("aabc"), rng.choice(natures)) for _ in range(count)]
            delay = rng.choice((0,) * 8 + (3, 90))
            self._publish(rng.choice(_PUBLISHERS), names, at=at, delay=delay)
        return times

    def _name(self, key, nature):
        return f"{key}{next(self._numbers)} {nature}"

    def _publish(self, publisher_name, names, *, at, delay=0):
        async def publish(process, publisher):
            earlier = [] if delay else [n for n in sorted(self._acknowledged) if n in self._before]
            for position, name in enumerate([] if delay else names):
                self._before[name] = [n for n in earlier + names[:position] if n[0] == name[0]]
            try:
                await publisher.publish_many(_queue, names, delay=delay)
            except PublishError as error:
                self.world.note(process, f"fails to publish {names}: {error}")
            else:
                self._acknowledged.update(names)

        self.world.add_client(publisher_name, publish, at=at)

    def unfinished(self):
        return sorted(self._acknowledged - self._finished)

    def timeout(self):
        return 2000

    def _check_started(self, name):
        if not self._runs[name]:
            self.world.violate("starved", f"{name} has waited {_STARTS_WITHIN} s behind a key")

    def on_commit(self, process, partition, writes):
        if not partition.startswith("keys:"):
            return
        for write in writes:
            if write.key.startswith("head:") and process.name in _LISTENERS:
                self._check_head(process, write)

    def _check_head(self, process, write):
        """Only a key's holder may take items out of it."""
        new = write.data and Head.read(Row(write.key, write.data, ""))
        old, holder = self._holders.get(write.key, (None, None))
        is_claim = new and new.holder and not (old and old.holder == new.holder)
        takes_items = not new or (old and old.id == new.id and new.finished != old.finished)
        if old and takes_items and holder is not process:
            self.world.violate("stale", f"{process.name} records in {write.key}, held by another")
        self._holders[write.key] = new, process if is_claim else holder

    def _make_listener(self, process, **settings):
        app = Listener(max_idle=1, **settings)
        options = {"concurrency": self._concurrency, "lease": _LEASE, "retry_delay": 3}
        app.on(_queue, **options, **self._options)(functools.partial(self._handle, process))

        @app.on_dead_letter
        async def finish(letter):
            if b" " in letter.body:  # Otherwise it is a turn.
                name = _queue.codec.decode(letter.body)
                self._finished.add(name)
                if self._leases_are_safe and not name.endswith(("killer", "rejected")):
                    self.world.violate("wrongly dead", f"{name}: {letter.reason}")

        return app

    async def _handle(self, process, name):
        world, running = self.world, self._running[name[0]]
        world.note(process, f"starts {name}")
        missing = [n for n in self._before.get(name, ()) if n not in self._finished]
        if missing and self._per_key == 1:
            world.violate("overtaken", f"{name} starts before {missing} finished")
        others = [other for owner, other in running if owner.alive]
        if self._leases_are_safe and len(others) >= self._per_key:
            world.violate("overlap", f"{name} starts while {others} runs")
        self._runs[name] += 1
        running.append((process, name))
        try:
            await self._act(process, name, name.split()[1])
        finally:
            running.remove((process, name))
        self._finished.add(name)

    async def _act(self, process, name, nature):
        await asyncio.sleep({"brief": 0.1, "slow": 0.7, "long": 1.5 * _LEASE}.get(nature, 0))
        if nature == "killer":
            await self.world.crash(process, name)
        if nature == "rejected":
            raise Reject
        if nature == "flaky" and self._runs[name] < 3:
            raise Retry(after=2 if self._runs[name] == 1 else 100)
        if nature == "deferring" and self._runs[name] < 2:
            raise Defer(70)


FAMILY = KeysFamily
