"""The `BlobStore` on azure-storage-blob, which is imported only once a blob is used."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import aiohttp
from azure.core.exceptions import AzureError

from pubsub.errors import BlobNotFound
from pubsub.stores import rules
from pubsub.stores.azure.account import Account
from pubsub.stores.azure.errors import AlreadyExists, ContainerNotFound, error_for
from pubsub.stores.azure.transport import (
    API_VERSION,
    Transport,
    import_sdk,
    request_options,
    sdk_credential,
)
from pubsub.stores.base import Blob
from triggers.errors import ConfigurationError, Unavailable

if TYPE_CHECKING:
    from azure.storage.blob.aio import ContainerClient

CONTAINER = "wakeq-blobs"
TIMEOUT = 10
_SLOWEST_UPLOAD = 250_000  # Bytes a second.
_SINGLE_REQUEST_BYTES = 2**31  # The SDK sends or fetches a smaller blob in one request.


class AzureBlobs:
    def __init__(self, storage: Account, create: bool) -> None:
        self._storage, self._may_create = storage, create
        self._client: ContainerClient | None = None

    async def create(self) -> None:
        with contextlib.suppress(AlreadyExists):
            async with self._container(CONTAINER) as container:
                await container.create_container(**request_options(TIMEOUT))

    async def put(self, name: str, data: bytes) -> None:
        rules.check_blob(name)
        try:
            await self._upload(name, data)
        except ContainerNotFound:
            if not self._may_create:
                raise
            await self.create()
            await self._upload(name, data)

    async def get(self, name: str) -> bytes:
        rules.check_blob(name)
        try:
            async with self._container(name) as container:
                download = await container.download_blob(name, **request_options(TIMEOUT))
                data: bytes = await download.readall()
                return data
        except ContainerNotFound:
            raise BlobNotFound(f"Blob {name!r} does not exist, nor does its container") from None

    async def delete(self, name: str) -> None:
        rules.check_blob(name)
        with contextlib.suppress(BlobNotFound, ContainerNotFound):
            async with self._container(name) as container:
                await container.delete_blob(name, **request_options(TIMEOUT))

    async def scan(self, queue: str) -> AsyncIterator[Blob]:
        rules.check_queue(queue)
        with contextlib.suppress(ContainerNotFound):
            async with self._container(f"{queue}/") as container:
                async for found in container.list_blobs(f"{queue}/", **request_options(TIMEOUT)):
                    if rules.is_blob_name(found.name):
                        yield Blob(found.name, found.last_modified.timestamp())

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def _upload(self, name: str, data: bytes) -> None:
        timeout = TIMEOUT + len(data) / _SLOWEST_UPLOAD
        async with self._container(name) as container:
            await container.upload_blob(name, data, overwrite=True, **request_options(timeout))

    @contextlib.asynccontextmanager
    async def _container(self, name: str) -> AsyncIterator["ContainerClient"]:
        """The client, with its failures turned into wakeq's errors."""
        if self._client is None:
            sdk = await import_sdk("azure.storage.blob.aio")
            self._client = self._client or self._connect(sdk)
        try:
            yield self._client
        except (AzureError, aiohttp.ClientError, OSError) as error:
            response = getattr(error, "response", None)
            if response is not None and response.status_code >= 300:
                raise error_for(response, self._storage, "Blob", name) from None
            raise Unavailable(
                f"The transfer of blob {name!r} was cut off ({type(error).__name__})"
            ) from None

    def _connect(self, sdk: Any) -> "ContainerClient":
        endpoint = self._storage.blob_endpoint
        if endpoint is None:
            raise ConfigurationError(
                "A large item needs Blob Storage, whose address cannot be derived from the queue "
                "endpoint. Set WAKEQ_STORAGE to a connection string with a BlobEndpoint."
            )
        client: ContainerClient = sdk.ContainerClient(
            endpoint,
            CONTAINER,
            sdk_credential(self._storage),
            transport=Transport(endpoint, read_timeout=TIMEOUT),
            api_version=API_VERSION,
            retry_total=0,
            max_single_put_size=_SINGLE_REQUEST_BYTES,
            max_single_get_size=_SINGLE_REQUEST_BYTES,
            # The SDK's own logger would log every request at INFO.
            logger=logging.Logger("wakeq.blobs", logging.WARNING),
        )
        return client
