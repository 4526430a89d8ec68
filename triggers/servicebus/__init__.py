"""The bus on Azure Service Bus. The SDK is imported only when a connection is made.

Each file imports only files that come after it in this list:

- `address` is the way in.
- `bus` sends and subscribes, and decides when to try again.
- `management` creates and deletes topics, subscriptions and rules.
- `rules` says which rule takes a set of subjects.
- `errors` turns the SDK's errors into wakeq's.
- `sdk` has the AMQP links, and all use of the SDK's private parts.
- `network` chooses the proxy and the trusted certificates.
- `settings` checks names and connection strings, and has the timeouts.
"""

from triggers.servicebus.address import ServiceBusAddress
from triggers.servicebus.settings import Timing

__all__ = ["ServiceBusAddress", "Timing"]
