"""Azure Storage: `account` reads the setting; `queues` and `blobs` adapt the SDKs."""

from pubsub.stores.azure.account import AzureStorage

__all__ = ["AzureStorage"]
