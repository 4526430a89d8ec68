"""Azure Storage.

- `account` reads the setting.
- `queues`, `blobs` and `records` are the stores. The first writes its own requests.
- `clock` learns the service's time from its answers.
- `transport` carries their requests.
- `errors` turns Azure's error responses into wakeq's errors.
"""

from pubsub.stores.azure.account import Account
from pubsub.stores.base import BlobStore, QueueStore, RecordStore

__all__ = ["AzureStorage"]


class AzureStorage(Account):
    """The `Storage` in an Azure account. Make one with `AzureStorage.parse`."""

    def connect(self, *, create: bool = True) -> tuple[QueueStore, BlobStore]:
        # Importing the SDK takes 0.3 s, which programs on the embedded store should not pay.
        from pubsub.stores.azure.blobs import AzureBlobs
        from pubsub.stores.azure.queues import AzureQueues

        return AzureQueues(self), AzureBlobs(self, create)

    def connect_records(self, *, create: bool = True) -> RecordStore:
        from pubsub.stores.azure.records import AzureRecords

        return AzureRecords(self, create)
