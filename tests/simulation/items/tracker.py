"""Knows, from outside the product, where each item is, and checks what becomes of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from pubsub import wire
from pubsub.stores.base import Message, Row
from pubsub.timers import Timer
from tests.simulation.family import Family
from tests.simulation.items.scenario import Item
from tests.simulation.loop import Process
from tests.simulation.storage import at_once

INPUT, OUTPUT = "jobs", "results"
_MOST_BLAMES = 6


def output_of(name):
    return f"{name}-result"


class Crash(NamedTuple):
    """A lease on an item ran out, and the process that had it did not get it straight back."""

    killer: str | None
    """The item that killed the lease's holder. None if the cause came from outside."""
    as_sole_suspect: bool
    alone: bool


@dataclass
class TrackedItem:
    item: Item
    queue: str
    not_before: float = 0
    publisher: Process | None = field(default=None, repr=False)
    promised: bool = False
    """Its publish returned; or it is an output, and its input is gone."""
    copies: int = 0
    puts: int = 0
    handled: int = 0
    dead: bool = False
    failures: int = 0
    deferrals: int = 0
    crashes: list[Crash] = field(default_factory=list)

    @property
    def done(self):
        return bool(self.handled or self.dead)


@dataclass
class _TrackedMessage:
    items: list[TrackedItem] = field(default_factory=list)
    pack: wire.Pack | None = None
    holder: Process | None = None
    holder_knows: bool = False
    excusable: Crash | None = None
    """A crash that is none, if the answer to the latest read reaches the holder."""


class ItemTracker(Family):
    def __init__(self, world, scenario):
        self.world, self.scenario = world, scenario
        self.items = {item.name: TrackedItem(item, INPUT) for item in scenario.items}
        if scenario.style in ("pipeline", "publishing"):
            for name in [output_of(item.name) for item in scenario.items]:
                self.items[name] = TrackedItem(Item(name), OUTPUT)
        self.messages = {}
        """By a message's id, or by the key of the timer that holds it."""

    def unfinished(self):
        # A publish that raised may have stored its item, and a publisher that lives covers it.
        return [
            name
            for name, one in self.items.items()
            if one.promised or (one.copies and one.publisher and one.publisher.alive)
            if not one.done and not (self.world.sleeper_is_alone and self._has_no_listener(one))
        ]

    def queues_with_work(self):
        return {one.queue for one in self.items.values() if one.promised and not one.done}

    def timeout(self):
        return self.scenario.timeout([(t.item, max(1, t.copies)) for t in self.items.values()])

    def check_at_end(self):
        for one in self.items.values():
            repeats = max(0, one.handled - 1)
            self.world.tally.update(
                {"items promised": +one.promised, "repeats": repeats, "dead letters": +one.dead}
            )

    def promise(self, names):
        for name in names:
            self.items[name].promised = True
            self._check_kept(self.items[name])
        self.world.check_sleepers()

    def on_put(self, queue, message_id, text):
        pack = _decode(text)
        if queue.endswith("-poison"):
            for one in self._items_in(pack):
                self._check_dead_letter(one, pack.death.reason)
                one.dead = True
            return
        self.messages[message_id] = _TrackedMessage()
        self._replace(message_id, pack)
        for one in self.messages[message_id].items:
            one.puts += 1

    def on_lease(self, process, message_id):
        message = self.messages[message_id]
        message.excusable = None
        if message.holder:
            pack = message.pack
            crash = Crash(message.holder.killed_by, pack.alone or pack.suspects == 1, pack.alone)
            for one in message.items:
                one.crashes.append(crash)
            if message.holder is process and message.holder_knows:
                message.excusable = crash
        message.holder, message.holder_knows = process, False

    def on_receive(self, process, message_id):
        message = self.messages[message_id]
        if message.holder is process:
            crash, message.excusable, message.holder_knows = message.excusable, None, True
            for one in message.items:
                one.crashes = [other for other in one.crashes if other is not crash]

    def on_update(self, message_id, seconds, text):
        if seconds != self.scenario.lease:
            self.messages[message_id].holder = None
        if text:
            self._replace(message_id, _decode(text))

    def on_delete(self, message_id):
        self._replace(message_id, None)

    on_expire = on_delete

    def on_commit(self, process, partition, writes):
        """A claim moves a timer to a new row, so new rows are counted before deleted ones."""
        rows = [write for write in writes if write.key.startswith("timer:")]
        for write in sorted(rows, key=lambda write: write.data is None):
            self.messages.setdefault(write.key, _TrackedMessage())
            self._replace(write.key, self._pack_of_timer(partition, write))

    def _pack_of_timer(self, partition, write):
        data, timer = write.data, Timer.read(Row(write.key, write.data or b"", ""))
        if data is not None and timer.form == "long":
            row = at_once(self.world.storage.records.get(partition, f"message:{timer.id}"))
            data = row and row.data
        return _decode(data.decode()) if data else None

    def _has_no_listener(self, one):
        return not self.world.is_served(one.queue)

    def _items_in(self, pack):
        """Another producer's message has no id but the message's own, so its body names it."""
        return [
            self.items.get(id) or self.items[orjson.loads(body)] for id, body, _ in pack.items()
        ]

    def _replace(self, message_id, pack):
        message = self.messages[message_id]
        before = message.items
        message.pack, message.items = pack, self._items_in(pack) if pack else []
        for one in message.items:
            one.copies += 1
        for one in before:
            one.copies -= 1
            self._check_kept(one)
            settled = one.handled and not (one.copies or one.dead)
            if settled and output_of(one.item.name) in self.items:
                self.promise([output_of(one.item.name)])

    def _check_kept(self, one):
        if one.promised and not (one.copies or one.done):
            self.world.violate("lost", f"{one.item.name} is neither stored, handled nor dead")

    def _check_dead_letter(self, one, reason):
        if one.done:  # This is a duplicate's.
            return
        if "process died" in reason:
            deserved = self._may_be_blamed(one)
        else:
            rejected = one.item.nature == "rejected"
            deserved = one.failures and (rejected or self._has_used_its_attempts(one))
        if not deserved:
            self.world.violate("wrongly dead", f"{one} is a dead letter: {reason}")

    def _has_used_its_attempts(self, one):
        return one.failures + len(one.crashes) >= self.scenario.max_attempts

    def _may_be_blamed(self, one):
        """A listener cannot tell a crash from outside from one that an item caused.

        So it may blame a sound item in two cases, and no others:
        - It was the sole suspect in six crashes, of which each that it ran alone in counts twice.
        - It has used its attempts, and ran alone in a crash. With `max_attempts` under 3, it was
          also the sole suspect in a second one.
        It did not run alone if another item caused the crash, whatever its message says.
        """
        blamed = [crash for crash in one.crashes if crash.as_sole_suspect]
        alone = sum(crash.alone and crash.killer in (None, one.item.name) for crash in blamed)
        if len(blamed) + alone >= _MOST_BLAMES:
            return True
        is_sure = alone and (self.scenario.max_attempts >= 3 or len(blamed) >= 2)
        return is_sure and self._has_used_its_attempts(one)


def _decode(text):
    return wire.decode(Message("", text, "", 0, 0))
