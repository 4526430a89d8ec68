"""What the stand-in stores: entities, messages, counters and faults. It survives a kill."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.support.standin.keys import check_token

CREDITS = {"sends": 1, "peeks": 1, "management": 10}
"""What a request costs. Each rule that a message meets, and each delivery, costs one more."""


@dataclass(frozen=True)
class Rule:
    subjects: tuple | None = None  # None takes all.
    sql: str | None = None  # A correlation filter has none.

    def takes(self, subject):
        return self.subjects is None or subject in self.subjects


@dataclass
class Subscription:
    description: str
    life: float
    auto_delete: float
    created: float
    accessed: float = 0
    last_arrival: float = 0
    rules: dict = field(default_factory=lambda: {"$Default": Rule()})
    messages: deque = field(default_factory=deque)  # Of (expiry, encoded message).
    size: int = 0

    def add(self, expiry, encoded):
        self.messages.append((expiry, encoded))
        self.size += len(encoded)

    def take(self):
        expiry, encoded = self.messages.popleft()
        self.size -= len(encoded)
        return expiry, encoded

    def drop_expired(self, now):
        while self.messages and self.messages[0][0] <= now:
            self.take()

    def subjects(self):
        """What its rules take between them; None is all."""
        rules = self.rules.values()
        return [subject for rule in rules for subject in rule.subjects or [None]]


@dataclass
class Namespace:
    topics: dict = field(default_factory=dict)  # Each maps names to subscriptions.
    counts: Counter = field(default_factory=Counter)
    busy: Counter = field(default_factory=Counter)
    skipped: float = 0
    deny_management: bool = False
    reject_key: bool = False
    basic_tier: bool = False
    token_failures: deque = field(default_factory=deque)  # The statuses of the next token checks.
    max_subscriptions: int = 2000
    max_topic_bytes: int = 2**30
    credits_per_second: float = math.inf
    second: int = 0
    spent: int = 0  # Credits, in that second.

    def now(self):
        return time.time() + self.skipped

    def grant(self, token, url):
        return check_token("wrong" if self.reject_key else token, url)

    def is_busy_for(self, kind):
        """If it is not, the request is charged."""
        self.spend(0)
        if self.busy[kind] <= 0 and self.spent < self.credits_per_second:
            self.spend(CREDITS[kind])
            return False
        self.busy[kind] -= 1
        self.counts["throttled"] += 1
        return True

    def spend(self, cost):
        if (second := int(self.now())) != self.second:
            self.second, self.spent = second, 0
        self.spent += cost
        self.counts["credits"] += cost

    def size(self, topic):
        return sum(each.size for each in self.topics[topic].values())

    def subscription(self, topic, name):
        return self.topics.get(topic, {}).get(name)

    def has(self, topic, name=None):
        exists = topic in self.topics and (name is None or name in self.topics[topic])
        return exists and not self.basic_tier

    def publish(self, topic, subject, life, encoded):
        """Store a message, and return the names of the subscriptions that took it."""
        self.counts["sends"] += 1
        now, takers = self.now(), []
        for name, subscription in self.topics[topic].items():
            self.spend(len(subscription.rules))
            if any(rule.takes(subject) for rule in subscription.rules.values()):
                expiry = now + min(life or math.inf, subscription.life)
                subscription.add(expiry, encoded)
                subscription.last_arrival = now
                takers.append(name)
        return takers

    def expire(self, attached):
        """Takes the harder case wherever Azure may choose.

        An arrival counts as activity, and messages expire only while somebody is receiving.
        """
        now = self.now()
        for topic, subscriptions in self.topics.items():
            for name, subscription in list(subscriptions.items()):
                if (topic, name) in attached:
                    subscription.drop_expired(now)
                    subscription.accessed = now
                idle = now - max(
                    subscription.created, subscription.accessed, subscription.last_arrival
                )
                if idle > subscription.auto_delete:
                    del subscriptions[name]
