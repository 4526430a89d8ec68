"""Knows, from outside the product, where each item is and what it is owed."""

from collections import Counter
from dataclasses import dataclass, field

from tests.simulation.loop import Process
from tests.simulation.scenario import Item

INPUT, OUTPUT = "jobs", "results"
_DOOMED = ("broken", "rejected", "killer")


def output_of(name):
    return f"{name}-result"


@dataclass
class Account:
    item: Item
    queue: str
    not_before: float = 0
    publisher: Process | None = None
    promised: bool = False
    """Its publish returned; or it is an output, and its input is gone."""
    copies: int = 0
    handled: int = 0
    dead: bool = False
    failures: int = 0
    lapses: Counter = field(default_factory=Counter)
    """Leases on it that ran out, by the name of the item that killed the holder, or None."""

    @property
    def done(self):
        return bool(self.handled or self.dead)


class Ledger:
    def __init__(self, scenario, violate, on_promise):
        self._scenario, self._violate, self._on_promise = scenario, violate, on_promise
        self.accounts = {item.name: Account(item, INPUT) for item in scenario.items}
        if scenario.style == "pipeline":
            for name in [output_of(item.name) for item in scenario.items]:
                self.accounts[name] = Account(Item(name), OUTPUT)
        self._messages, self._holders = {}, {}
        self.killed_by = {}

    def owed(self):
        return [a for a in self.accounts.values() if a.promised and not a.done]

    def unannounced(self):
        """Stored by a publish that raised, whose publisher has lived on to ring for it."""
        return [
            account
            for account in self.accounts.values()
            if account.copies and not account.done and account.publisher and account.publisher.alive
        ]

    def copies(self):
        return [(account.item, max(1, account.copies)) for account in self.accounts.values()]

    def promise(self, names):
        for name in names:
            self.accounts[name].promised = True
            self._check_kept(self.accounts[name])
        self._on_promise()

    def stored(self, queue, message_id, pack):
        if queue.endswith("-poison"):
            for name in pack.ids:
                self._died(self.accounts[name], pack.death.reason)
        else:
            self._messages[message_id] = []
            self.updated(message_id, pack.ids, released=False)

    def leased(self, message_id, process):
        if before := self._holders.get(message_id):
            for name in self._messages[message_id]:
                self.accounts[name].lapses[self.killed_by.get(before)] += 1
        self._holders[message_id] = process

    def updated(self, message_id, names, *, released):
        """`names` is what the message now holds, or None if that is unchanged."""
        if released:
            self._holders.pop(message_id, None)
        if names is None:
            return
        before, self._messages[message_id] = self._messages[message_id], names
        for name in names:
            self.accounts[name].copies += 1
        for name in before:
            account = self.accounts[name]
            account.copies -= 1
            self._check_kept(account)
            settled = account.handled and not (account.copies or account.dead)
            if settled and output_of(name) in self.accounts:
                self.promise([output_of(name)])

    def _check_kept(self, account):
        if account.promised and not (account.copies or account.done):
            self._violate("lost", f"{account.item.name} is neither stored, handled nor dead")

    def _died(self, account, reason):
        if not (account.done or self._deserves_death(account, reason)):
            self._violate("lost", f"{account} did not deserve to be a dead letter: {reason}")
        account.dead = True

    def _deserves_death(self, account, reason):
        if account.item.nature == "rejected" and account.failures:
            return True
        if account.failures + account.lapses.total() < self._scenario.max_attempts:
            return False
        # Another item's crash may cost it an attempt, but never its last.
        by_failure = account.failures and "process died" not in reason
        return bool(by_failure or account.lapses[None] or account.item.nature in _DOOMED)
