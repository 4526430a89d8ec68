"""A stand-in for Azure Service Bus, which the unmodified SDK talks to over real sockets.

It knows topics, subscriptions, subject filters and receive-and-delete: what wakeq uses, no more.
"""

from tests.support.standin.control import StandIn, Stats
from tests.support.standin.keys import StubCredential

__all__ = ["StandIn", "Stats", "StubCredential"]
