"""Azure Storage.

- `account` reads the setting.
- `queues` and `blobs` are the stores, each on its own SDK.
- `transport` carries their requests, and holds all use of the SDKs' private parts.
- `errors` turns Azure's error responses into wakeq's errors.
"""

from pubsub.stores.azure.account import Account
from pubsub.stores.base import BlobStore, QueueStore

__all__ = ["AzureStorage"]


class AzureStorage(Account):
    """The `Storage` in an Azure account. Make one with `AzureStorage.parse`."""

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        # Importing the SDK takes 0.3 s, which programs on the embedded store should not pay.
        from pubsub.stores.azure.blobs import AzureBlobs
        from pubsub.stores.azure.queues import AzureQueues

        return AzureQueues(self), AzureBlobs(self, create)
