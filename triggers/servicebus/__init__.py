"""The bus on Azure Service Bus. The SDK is imported only when a connection is made."""

from triggers.servicebus.address import ServiceBusAddress

__all__ = ["ServiceBusAddress"]
