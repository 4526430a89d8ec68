"""Another producer's message may expire unread, but not once a listener that lives has had it."""

import math
from collections import defaultdict
from typing import ClassVar

import orjson

from listener.leased_message import LeasedMessage
from listener.rules import outcome
from pubsub import Queue
from pubsub.errors import PublishError
from tests.simulation.faults import PAUSES, STORAGE_FAULTS, Fault, near
from tests.simulation.items.programs import ItemFamily
from tests.simulation.items.scenario import Theme, generate
from tests.simulation.items.tracker import INPUT

_THEME = Theme(
    listeners=(1, 1, 2),
    hows=("alone", "alone", "together"),
    delays=(0,),
    natures=("flaky", "deferring", "slow", "long", "broken"),
    nature_odds=0.5,
    quick_share=1,
    pauses=(2, 12, 30),
    styles=("plain", "plain", "serial", "batch"),
)
_LIFETIMES = (1, 2, 4, 7, 12, 20, 40, 90)


def expiry_is_ignored(patch):
    init = LeasedMessage.__init__

    def as_lasting(leased, consumer, shard, message, *args):
        init(leased, consumer, shard, message._replace(expires_in=math.inf), *args)

    patch(LeasedMessage, "__init__", as_lasting)


def a_lease_may_outlast_the_message(patch):
    patch(outcome, "may_expire", lambda *args: False)


class ExpiryFamily(ItemFamily):
    seeds = range(25)
    broken_rules: ClassVar = {expiry_is_ignored: "lost", a_lease_may_outlast_the_message: "lost"}

    def draw(self, rng):
        scenario = generate(rng, _THEME)
        self._lifetimes = {item.name: rng.choice(_LIFETIMES) for item in scenario.items}
        self._receivers = defaultdict(list)
        self._expiring = {}
        """The item in each of the other producer's messages."""
        if rng.random() < 0.4:
            at, lasts = near(rng, rng.choice(scenario.publishes).at), rng.choice((3, 12, 45))
            kind, only = rng.choice(("refused", "unanswered", "late")), rng.choice(("put", ""))
            scenario.faults.append(Fault(at, kind, "L1", lasts, only=only))
        # Each read of a bare message counts as an attempt, which the tracker does not follow.
        if rng.random() < 0.3:
            return scenario._replace(format="json", max_attempts=50, publishes=_sound(scenario))
        return scenario

    async def publish(self, plan, process, publisher):
        for item in plan.items:
            text, lifetime = orjson.dumps(item.name).decode(), self._lifetimes[item.name]
            self._expiring[self.world.storage.put_expiring(INPUT, text, lifetime)] = item.name
        try:
            await publisher.notify(Queue(INPUT, str), payload_size=len(plan.items), cover=1)
        except PublishError:
            self.world.note(process, "could not notify")

    def on_receive(self, process, message_id):
        super().on_receive(process, message_id)
        if name := self._expiring.get(message_id):
            self._receivers[name].append(process)

    def unfinished(self):
        return [
            name
            for name, receivers in self._receivers.items()
            if self.items[name].copies and not self.items[name].done
            if any(process.alive for process in receivers)
        ]

    def check_at_end(self):
        super().check_at_end()
        self.world.tally["expired unread"] += len(self.items.keys() - self._receivers.keys())
        for name, one in self.items.items():
            if self._must_be_kept(name) and not (one.done or one.copies):
                self.world.violate("lost", f"{name} expired, though a listener had it")

    def _must_be_kept(self, name):
        """A listener that stops cleanly must store a copy too, if storage lets it."""
        hindered = any(fault.kind in (*STORAGE_FAULTS, *PAUSES) for fault in self.scenario.faults)
        has_been_copied = self.items[name].puts > 1
        return has_been_copied or any(
            process.alive or (process.stopped_cleanly and not hindered)
            for process in self._receivers.get(name, ())
        )


def _sound(scenario):
    def mend(item):
        return item._replace(nature="quick") if item.nature == "broken" else item

    return [plan._replace(items=tuple(map(mend, plan.items))) for plan in scenario.publishes]


FAMILY = ExpiryFamily
