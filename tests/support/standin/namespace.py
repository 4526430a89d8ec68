"""What the stand-in stores: entities, messages, counters and faults. It survives a kill."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.support.standin.keys import is_genuine


@dataclass
class Subscription:
    description: str
    life: float
    auto_delete: float
    created: float
    accessed: float = 0
    last_arrival: float = 0
    rules: dict = field(default_factory=lambda: {"$Default": None})  # A subject; None takes all.
    messages: deque = field(default_factory=deque)  # Of (expiry, encoded message).

    def drop_expired(self, now):
        self.messages = deque(entry for entry in self.messages if entry[0] > now)


@dataclass
class Namespace:
    topics: dict = field(default_factory=dict)  # Each maps names to subscriptions.
    counts: Counter = field(default_factory=Counter)
    busy: Counter = field(default_factory=Counter)
    skipped: float = 0
    deny_management: bool = False
    reject_key: bool = False
    basic_tier: bool = False

    def now(self):
        return time.time() + self.skipped

    def admits(self, token):
        return not self.reject_key and is_genuine(token)

    def is_busy_for(self, kind):
        if self.busy[kind] <= 0:
            return False
        self.busy[kind] -= 1
        self.counts["throttled"] += 1
        return True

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
            if any(rule in (None, subject) for rule in subscription.rules.values()):
                expiry = now + min(life or math.inf, subscription.life)
                subscription.messages.append((expiry, encoded))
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
