"""The `QueueStore` on azure-storage-queue."""

import contextlib
import functools
import math
import time
from datetime import MAXYEAR, datetime
from email.utils import formatdate, parsedate_to_datetime
from typing import Any

from azure.core.exceptions import ResourceExistsError
from azure.core.pipeline.policies import AsyncHTTPPolicy
from azure.storage.queue import QueueMessage
from azure.storage.queue.aio import QueueClient, QueueServiceClient

from pubsub.stores import rules
from pubsub.stores.azure.account import Account
from pubsub.stores.azure.errors import AlreadyExists, error_for
from pubsub.stores.azure.transport import (
    API_VERSION,
    Transport,
    request_options,
    sdk_credential,
    short_pipeline_options,
)
from pubsub.stores.base import Message
from triggers.errors import Unavailable

TIMEOUT = 5
BULK_TIMEOUT = 10
"""For requests that carry message texts, which can add up to 2 MB."""
_MIN_TIMEOUT = 2
_NEVER_EXPIRES = -1


class AzureQueues:
    def __init__(self, storage: Account) -> None:
        self._storage = storage
        self._transport = Transport(storage.queue_endpoint)
        service = QueueServiceClient(
            storage.queue_endpoint, sdk_credential(storage), transport=self._transport
        )
        self._policy = _RequestPolicy(storage)
        self._client_options = short_pipeline_options(service, self._transport, self._policy)
        self._clients: dict[str, QueueClient] = {}

    async def create(self, queue: str) -> None:
        with contextlib.suppress(ResourceExistsError, AlreadyExists):
            await self._client(queue).create_queue(**_options(queue, TIMEOUT))

    async def drop(self, queue: str) -> None:
        await self._client(queue).delete_queue(**_options(queue, TIMEOUT))

    async def clear(self, queue: str) -> None:
        # The service is told to stop first, so that it answers that there is more to clear.
        await self._client(queue).clear_messages(timeout=TIMEOUT, **_options(queue, BULK_TIMEOUT))

    async def put(self, queue: str, text: str, delay: int = 0) -> str:
        rules.check_put(text, delay)
        return (await self._put(queue, text, delay)).id

    async def put_leased(self, queue: str, text: str, seconds: int) -> Message:
        rules.check_put_leased(text, seconds)
        return self._message(await self._put(queue, text, seconds))

    async def lease(self, queue: str, limit: int, seconds: int) -> list[Message]:
        rules.check_lease(limit, seconds)
        pages = self._client(queue).receive_messages(
            messages_per_page=limit,
            visibility_timeout=seconds,
            **_options(queue, min(max(seconds, _MIN_TIMEOUT), BULK_TIMEOUT)),
        )
        page = await anext(pages.by_page(), None)  # Only one page, as each costs a request.
        return [self._message(found) async for found in page] if page else []

    async def update(
        self, queue: str, message_id: str, receipt: str, seconds: int, text: str | None = None
    ) -> str:
        rules.check_update(seconds, text)
        timeout: float = BULK_TIMEOUT
        if text is None:  # A renewal that hangs must leave time for another.
            timeout = min(max(seconds / 3, _MIN_TIMEOUT), TIMEOUT) if seconds else TIMEOUT
        updated = await self._client(queue).update_message(
            message_id, receipt, text, visibility_timeout=seconds, **_options(queue, timeout)
        )
        return updated.pop_receipt or ""

    async def delete(self, queue: str, message_id: str, receipt: str) -> None:
        await self._client(queue).delete_message(message_id, receipt, **_options(queue, TIMEOUT))

    async def count(self, queue: str) -> int:
        properties = await self._client(queue).get_queue_properties(**_options(queue, TIMEOUT))
        if properties.approximate_message_count is None:
            raise Unavailable(f"Azure Storage gave no count for queue {queue!r}")
        return properties.approximate_message_count

    async def peek(self, queue: str, limit: int) -> list[Message]:
        rules.check_limit(limit)
        seen = await self._client(queue).peek_messages(limit, **_options(queue, BULK_TIMEOUT))
        return [self._message(found) for found in seen]

    async def close(self) -> None:
        await self._transport.close()  # type: ignore[no-untyped-call]

    async def _put(self, queue: str, text: str, delay: int) -> QueueMessage:
        return await self._client(queue).send_message(
            text,
            visibility_timeout=delay or None,
            time_to_live=_NEVER_EXPIRES,
            # A limit for the service, so that a put cannot take effect long after it timed out.
            timeout=TIMEOUT,
            **_options(queue, BULK_TIMEOUT),
        )

    def _message(self, found: Any) -> Message:
        return Message(
            found.id,
            found.content or "",
            found.pop_receipt or "",
            found.dequeue_count or 0,
            found.inserted_on.timestamp(),
            self._seconds_until(found.expires_on),
        )

    def _seconds_until(self, expiry: datetime) -> float:
        if expiry.year == MAXYEAR:
            return math.inf
        # The date is in whole seconds, so the service's clock may be up to one further on.
        return max((expiry - parsedate_to_datetime(self._policy.date)).total_seconds() - 1, 0)

    def _client(self, queue: str) -> QueueClient:
        if queue not in self._clients:
            rules.check_queue(queue)
            self._clients[queue] = QueueClient(
                self._storage.queue_endpoint,
                queue,
                sdk_credential(self._storage),
                api_version=API_VERSION,
                **self._client_options,
            )
        return self._clients[queue]


class _RequestPolicy(AsyncHTTPPolicy[Any, Any]):
    """Prepares each request, and raises wakeq's error if it fails. Needs the option `queue`."""

    def __init__(self, storage: Account) -> None:
        self._storage = storage
        self.date = ""
        """The service's time, as its latest answer gave it."""

    async def send(self, request: Any) -> Any:
        http = request.http_request
        http.headers["x-ms-date"] = _http_date(int(time.time()))
        if http.content and b"\r" in http.content:
            # The SDK does not escape a CR, and XML parsers read an unescaped one as LF.
            http.set_bytes_body(http.content.replace(b"\r", b"&#13;"))
        response = await self.next.send(request)
        answer, queue = response.http_response, request.context.options["queue"]
        if answer.status_code >= 300:
            raise error_for(answer, self._storage, "Queue", queue)
        if "x-ms-request-id" not in answer.headers:
            raise Unavailable(
                f"The answer for queue {queue!r} did not come from Queue Storage. Check the "
                "endpoint in WAKEQ_STORAGE, and any proxy on the way."
            )
        self.date = answer.headers["Date"]
        return response


@functools.lru_cache(1)
def _http_date(second: int) -> str:
    return formatdate(second, usegmt=True)


def _options(queue: str, timeout: float) -> dict[str, Any]:
    return request_options(timeout) | {"queue": queue}
