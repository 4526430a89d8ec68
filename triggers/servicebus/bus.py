"""The `Bus` on one Service Bus topic, and the setting up of that topic ahead of time."""

import asyncio
from collections.abc import Collection
from itertools import count

from triggers.bus import Receiver
from triggers.errors import Unavailable
from triggers.servicebus.address import ServiceBusAddress
from triggers.servicebus.entities import Entities
from triggers.servicebus.faults import translate
from triggers.servicebus.sender import Sender
from triggers.servicebus.subscriber import Subscriber

_PROVISION_ATTEMPTS = 4


class ServiceBus(Sender):
    """Sends share a link. Each subscription has its own, which ends with it."""

    async def subscribe(self, subjects: Collection[str] | None, receiver: Receiver) -> None:
        await Subscriber(self._address, subjects, receiver).run()


async def provision(address: ServiceBusAddress, subjects: Collection[str] | None) -> None:
    for attempt in count(1):
        try:
            async with Entities(address, address.timing.answer) as entities:
                await entities.ensure_topic()
                if address.subscription:
                    await entities.ensure_subscription(address.subscription, subjects, exactly=True)
                return
        except Exception as error:
            fault = translate(error, address, has_worked=False)
        if attempt == _PROVISION_ATTEMPTS or not isinstance(fault, Unavailable):
            raise fault
        await asyncio.sleep(address.timing.reconnect.delay(attempt))
