"""The `QueueStore` on Queue Storage's REST API.

The SDK's client takes more CPU to build a request and read its answer than the request itself
does. So the requests are written out here, and the SDK only signs them. A test holds each one
equal to what that client would send.
"""

import contextlib
import functools
import math
import time
import zlib
from datetime import MAXYEAR
from email.utils import formatdate, parsedate_to_datetime
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from azure.core.pipeline import AsyncPipeline
from azure.core.pipeline.transport import HttpRequest
from azure.storage.queue.aio import QueueServiceClient

from pubsub.stores import rules
from pubsub.stores.azure.account import Account
from pubsub.stores.azure.errors import AlreadyExists, error_for
from pubsub.stores.azure.transport import API_VERSION, Transport, sdk_credential
from pubsub.stores.base import Message
from triggers.errors import ConfigurationError, Unavailable

TIMEOUT = 5
BULK_TIMEOUT = 10
"""For requests that carry message texts, which can add up to 2 MB."""
_MIN_TIMEOUT = 2
_NEVER_EXPIRES = -1


class AzureQueues:
    def __init__(self, storage: Account) -> None:
        self._storage = storage
        self._transport = Transport(storage.queue_endpoint)
        self._pipeline = AsyncPipeline(self._transport, [_signing_policy(storage, self._transport)])

    async def create(self, queue: str) -> None:
        with contextlib.suppress(AlreadyExists):
            await self._request("PUT", queue, "", TIMEOUT)

    async def drop(self, queue: str) -> None:
        await self._request("DELETE", queue, "", TIMEOUT)

    async def clear(self, queue: str) -> None:
        # The service is told to stop first, so that it answers that there is more to clear.
        await self._request("DELETE", queue, f"/messages?timeout={TIMEOUT}", BULK_TIMEOUT)

    async def put(self, queue: str, text: str, delay: int = 0) -> str:
        rules.check_put(text, delay)
        return (await self._put(queue, text, delay)).id

    async def put_leased(self, queue: str, text: str, seconds: int) -> Message:
        rules.check_put_leased(text, seconds)
        return (await self._put(queue, text, seconds))._replace(text=text)

    async def lease(self, queue: str, limit: int, seconds: int) -> list[Message]:
        rules.check_lease(limit, seconds)
        target = f"/messages?numofmessages={limit}&visibilitytimeout={seconds}"
        timeout = min(max(seconds, _MIN_TIMEOUT), BULK_TIMEOUT)
        return _messages(await self._request("GET", queue, target, timeout), queue)

    async def update(
        self, queue: str, message_id: str, receipt: str, seconds: int, text: str | None = None
    ) -> str:
        rules.check_update(seconds, text)
        timeout: float = BULK_TIMEOUT
        if text is None:  # A renewal that hangs must leave time for another.
            timeout = min(max(seconds / 3, _MIN_TIMEOUT), TIMEOUT) if seconds else TIMEOUT
        target = f"{_leased_message(message_id, receipt)}&visibilitytimeout={seconds}"
        answer = await self._request("PUT", queue, target, timeout, text)
        if not (fresh := answer.headers.get("x-ms-popreceipt")):
            raise _not_from_the_service(queue)
        return str(fresh)

    async def delete(self, queue: str, message_id: str, receipt: str) -> None:
        await self._request("DELETE", queue, _leased_message(message_id, receipt), TIMEOUT)

    async def count(self, queue: str) -> int:
        answer = await self._request("GET", queue, "?comp=metadata", TIMEOUT)
        count = answer.headers.get("x-ms-approximate-messages-count", "")
        if not count.isdecimal():
            raise Unavailable(f"Azure Storage gave no count for queue {queue!r}")
        return int(count)

    async def peek(self, queue: str, limit: int) -> list[Message]:
        rules.check_limit(limit)
        target = f"/messages?peekonly=true&numofmessages={limit}"
        return _messages(await self._request("GET", queue, target, BULK_TIMEOUT), queue)

    async def close(self) -> None:
        await self._transport.close()  # type: ignore[no-untyped-call]

    async def _put(self, queue: str, text: str, delay: int) -> Message:
        # The service gets a time limit, so that a put cannot take effect long after it timed out.
        target = f"/messages?messagettl={_NEVER_EXPIRES}&timeout={TIMEOUT}"
        target += f"&visibilitytimeout={delay}" if delay else ""
        stored = _messages(await self._request("POST", queue, target, BULK_TIMEOUT, text), queue)
        if not stored:
            raise _not_from_the_service(queue)
        return stored[0]

    async def _request(
        self, method: str, queue: str, target: str, timeout: float, text: str | None = None
    ) -> Any:
        """Gives the answer, or raises wakeq's error. `target` follows the queue in the URL."""
        rules.check_queue(queue)
        headers = {
            "x-ms-date": _http_date(int(time.time())),
            "x-ms-version": API_VERSION,
            "Accept": "application/xml",
        }
        body = None
        if text is not None:
            body = _body(text)
            headers |= {"Content-Type": "application/xml", "Content-Length": str(len(body))}
        url = f"{self._storage.queue_endpoint}/{queue}{target}"
        request = HttpRequest(method, url, data=body)
        request.headers = headers  # The signer reads a plain dict faster than the SDK's own kind.
        answer = (await self._pipeline.run(request, answer_timeout=timeout)).http_response
        if answer.status_code >= 300:
            raise error_for(answer, self._storage, "Queue", queue)
        if "x-ms-request-id" not in answer.headers:
            raise _not_from_the_service(queue)
        return answer


def _signing_policy(storage: Account, transport: Transport) -> Any:
    """The SDK's policy for a key, a SAS or tokens. The stores use no other private part."""
    client = QueueServiceClient(
        storage.queue_endpoint, sdk_credential(storage), transport=transport
    )
    if policy := getattr(client, "_credential_policy", None):
        return policy
    raise ConfigurationError(
        "The installed azure-storage-queue has changed parts that wakeq relies on. Upgrade wakeq, "
        "or install azure-storage-queue==12.18.*."
    )


def _leased_message(message_id: str, receipt: str) -> str:
    return f"/messages/{quote(message_id, safe='')}?popreceipt={quote(receipt, safe='')}"


def _body(text: str) -> bytes:
    escaped = escape(text, {"\r": "&#13;"})  # XML parsers read an unescaped CR as LF.
    return (
        "<?xml version='1.0' encoding='utf-8'?>\n"
        f"<QueueMessage><MessageText>{escaped}</MessageText></QueueMessage>"
    ).encode()


def _messages(answer: Any, queue: str) -> list[Message]:
    try:
        # The date is in whole seconds, so the service's clock may be up to one further on.
        now = _parse_date(answer.headers["Date"]) + 1
        return [_message(element, now) for element in ElementTree.fromstring(answer.body())]
    except (ElementTree.ParseError, LookupError, ValueError, zlib.error):
        raise _not_from_the_service(queue) from None


def _message(element: ElementTree.Element, now: float) -> Message:
    """A peek's answer has no receipt, and a put's has no text and no count."""
    fields = {child.tag: child.text or "" for child in element}
    return Message(
        fields["MessageId"],
        fields.get("MessageText", ""),
        fields.get("PopReceipt", ""),
        int(fields.get("DequeueCount", 0)),
        _parse_date(fields["InsertionTime"]),
        max(_parse_date(fields["ExpirationTime"]) - now, 0),
    )


def _not_from_the_service(queue: str) -> Unavailable:
    return Unavailable(
        f"The answer for queue {queue!r} did not come from Queue Storage. Check the "
        "endpoint in WAKEQ_STORAGE, and any proxy on the way."
    )


@functools.lru_cache(64)
def _parse_date(text: str) -> float:
    """Seconds since the epoch. Azure writes "never" as the last day of the year 9999."""
    date = parsedate_to_datetime(text)
    return math.inf if date.year == MAXYEAR else date.timestamp()


@functools.lru_cache(1)
def _http_date(second: int) -> str:
    return formatdate(second, usegmt=True)
