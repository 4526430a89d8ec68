"""Names a Service Bus topic, and connects to it."""

from collections.abc import Collection

from triggers.bus import Bus
from triggers.servicebus.settings import TopicSettings


class ServiceBusAddress(TopicSettings):
    """A `BusAddress`. The SDK is slow to import, so that waits until a method needs it."""

    def connect(self) -> Bus:
        from triggers.servicebus.bus import ServiceBus

        return ServiceBus(self)

    async def provision(self, subjects: Collection[str] | None) -> None:
        """Create the topic, and the named subscription with filters for exactly `subjects`."""
        from triggers.servicebus.bus import provision

        await provision(self, subjects)
