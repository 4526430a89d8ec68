"""A short pipeline for the queue SDK's clients, in place of their seventeen policies.

Those cost more CPU than the request itself, and retry, log and trace, which is not wanted here.
"""

import functools
import time
from email.utils import formatdate
from typing import Any

from azure.core.pipeline import AsyncPipeline
from azure.core.pipeline.policies import AsyncHTTPPolicy
from azure.storage.queue.aio import QueueServiceClient

from pubsub.stores.azure.access import sdk_credential
from pubsub.stores.azure.account import AzureStorage
from pubsub.stores.azure.refusals import explain
from pubsub.stores.azure.transport import Transport
from triggers.errors import Unavailable


def short_pipeline(storage: AzureStorage, transport: Transport) -> AsyncPipeline[Any, Any]:
    service = QueueServiceClient(
        storage.queue_endpoint, sdk_credential(storage), transport=transport
    )
    authorize: Any = service._credential_policy
    return AsyncPipeline(transport, [_Essentials(storage), authorize])


class _Essentials(AsyncHTTPPolicy[Any, Any]):
    """Completes a request, and raises our error for a refusal. Needs the option `queue`."""

    def __init__(self, storage: AzureStorage) -> None:
        self._storage = storage

    async def send(self, request: Any) -> Any:
        http = request.http_request
        http.headers["x-ms-date"] = _http_date(int(time.time()))
        if http.content and b"\r" in http.content:
            # The SDK leaves it bare, and XML parsers read a bare CR as LF.
            http.set_bytes_body(http.content.replace(b"\r", b"&#13;"))
        response = await self.next.send(request)
        answer, queue = response.http_response, request.context.options["queue"]
        if answer.status_code >= 300:
            raise explain(answer, self._storage, "Queue", queue)
        if "x-ms-request-id" not in answer.headers:
            raise Unavailable(
                f"What came back for queue {queue!r} is no Queue Storage answer; check the "
                "endpoint in WAKEQ_STORAGE, and any proxy on the way"
            )
        return response


@functools.lru_cache(1)
def _http_date(second: int) -> str:
    return formatdate(second, usegmt=True)
