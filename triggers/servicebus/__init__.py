"""The bus on Azure Service Bus. The SDK is imported only when a connection is made."""

from triggers.servicebus.address import ServiceBusAddress
from triggers.servicebus.timing import Timing

__all__ = ["ServiceBusAddress", "Timing"]
