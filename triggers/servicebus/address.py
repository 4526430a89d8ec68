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

    async def unread_subscriptions(self) -> list[tuple[str, int]]:
        """The name and message count of each subscription whose messages nobody is reading.

        That is, nobody has for five minutes. Asking needs the right to manage the topic.
        """
        from triggers.servicebus.bus import unread_subscriptions

        return await unread_subscriptions(self)
