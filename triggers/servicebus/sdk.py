"""AMQP links, and the workarounds that they need. All use of the SDK's private parts is here."""

import asyncio
import contextlib
import functools
import logging
import os
import ssl
from collections.abc import Coroutine
from typing import Any, TypeVar

import certifi
from azure.servicebus import ServiceBusMessage, ServiceBusReceiveMode, TransportType
from azure.servicebus._pyamqp.error import TokenAuthFailure
from azure.servicebus.aio import ServiceBusClient
from azure.servicebus.amqp import AmqpMessageBodyType

from triggers._runtime.credentials import as_async
from triggers.servicebus.settings import TopicSettings

T = TypeVar("T")

_SOCKET_TIMEOUT = 5.0  # An idle receiver wakes this often; the default costs 0.2% of a core.
_PREFETCH = 32  # With none, the SDK starts a keep-alive task whatever it is told.
_CLOSE_TIMEOUT = 0.25
_CANCEL_INTERVAL = 0.05


async def with_timeout(seconds: float, call: Coroutine[Any, Any, T]) -> T:
    """Await a call into the SDK, or raise `TimeoutError`. Either way, the call has ended."""
    task = asyncio.create_task(call)
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise TimeoutError
        return task.result()
    finally:
        _cancel_until_done(task)
        if not task.done():
            await asyncio.wait([task])


def _cancel_until_done(task: asyncio.Task[Any]) -> None:
    """The SDK sometimes swallows a cancellation."""
    # Reading the exception keeps asyncio from logging that nobody did.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    if task.cancel():
        task.get_loop().call_later(_CANCEL_INTERVAL, _cancel_until_done, task)


def is_token_refusal(error: object) -> bool:
    """The SDK raises the same error for a token that expired, or that could not be checked."""
    return isinstance(error, TokenAuthFailure) and error.status_code in (None, 401, 403, 404)


class Link:
    """One link, on a connection of its own.

    After any error, close it and make another. If it were used again, the SDK would reconnect
    without saying so, and nobody would know that messages may have been missed.
    """

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._amqp: Any = None
        self._connection: Any = None

    async def open(self) -> None:
        # The SDK makes its AMQP client while it opens, and forgets it on a failure. We catch the
        # client as it is made, to speed up its handshake and to be able to close its socket.
        handler, create = self._handler, self._handler._create_handler

        def create_and_keep(auth: object) -> None:
            create(auth)
            self._amqp = handler._handler
            self._amqp.client_ready_async = self._handshake

        handler._create_handler = create_and_keep
        try:
            await handler.__aenter__()
        finally:
            del handler._create_handler
            if self._amqp:
                del self._amqp.client_ready_async

    async def _handshake(self) -> bool:
        """Replaces the SDK's loop, which sleeps 50 ms after each of a dozen frames."""
        self._connection = self._amqp._connection
        while not await type(self._amqp).client_ready_async(self._amqp):
            await asyncio.sleep(0)
        return True

    def is_open(self) -> bool:
        return bool(self._handler._running)

    async def close(self) -> None:
        """Quick, and never fails. The SDK leaves a broken or half-open connection's socket open."""
        connection = self._connection or (self._amqp and self._amqp._connection)
        try:
            with contextlib.suppress(Exception):
                await with_timeout(_CLOSE_TIMEOUT, self._handler.close())
        finally:
            transport = connection and connection._transport
            if writer := getattr(transport, "writer", None):
                writer.transport.abort()
            if websocket_session := getattr(transport, "session", None):
                await websocket_session.close()


class SendLink(Link):
    def __init__(self, settings: TopicSettings) -> None:
        super().__init__(
            _client(settings).get_topic_sender(
                settings.topic, keep_alive=0, socket_timeout=_SOCKET_TIMEOUT
            )
        )

    async def send(self, message: ServiceBusMessage) -> None:
        await self._handler.send_messages(message)


class ReceiveLink(Link):
    def __init__(self, settings: TopicSettings, subscription: str, quiet: float) -> None:
        self._quiet = quiet
        self._message_is_waiting = False
        super().__init__(
            _client(settings).get_subscription_receiver(
                settings.topic,
                subscription,
                receive_mode=ServiceBusReceiveMode.RECEIVE_AND_DELETE,
                prefetch_count=_PREFETCH,
                keep_alive=0,  # Its task would read frames too, and hold messages for 200 ms.
                socket_timeout=min(_SOCKET_TIMEOUT, quiet),
            )
        )

    async def receive(self) -> tuple[str | None, bytes] | None:
        """The next subject and body, or None if nothing came for `quiet` seconds."""
        messages = await self._handler.receive_messages(1, max_wait_time=self._quiet)
        if not messages:
            if self._amqp._shutdown:
                raise ConnectionError("the receiver ended without an error")
            if self._message_is_waiting:
                raise ConnectionError("the subscription holds messages but delivers none")
            return None
        self._message_is_waiting = False
        # The SDK keeps each tag until its message is settled, which in this mode is never.
        self._amqp._link._received_delivery_tags.clear()
        message = messages[0]
        is_data = message.body_type == AmqpMessageBodyType.DATA
        return message.subject, b"".join(message.body) if is_data else str(message.body).encode()

    async def check_alive(self) -> None:
        """Peek at the subscription. That tests this connection, and wakes no other process."""
        self._message_is_waiting = bool(await self._handler.peek_messages(1))


def tls_context() -> ssl.SSLContext:
    return _cached_tls_context(os.environ.get("SSL_CERT_FILE") or certifi.where())


@functools.cache
def _cached_tls_context(certificates: str) -> ssl.SSLContext:
    """The SDK would parse every certificate again for each connection, on the event loop."""
    return ssl.create_default_context(cafile=certificates)


def _client(settings: TopicSettings) -> ServiceBusClient:
    reduce_sdk_logging()
    options: dict[str, Any] = {
        "retry_total": 0,
        "ssl_context": tls_context(),
        "transport_type": TransportType.AmqpOverWebsocket
        if settings.websockets
        else TransportType.Amqp,
    }
    if ":" in settings.host:  # Otherwise the SDK ignores the port.
        options["custom_endpoint_address"] = f"sb://{settings.host}"
    if settings.connection_string:
        return ServiceBusClient.from_connection_string(settings.connection_string, **options)
    return ServiceBusClient(settings.host, as_async(settings.credential), **options)


def reduce_sdk_logging() -> None:
    """The SDK logs dozens of INFO lines for each connection. A user's own level is kept."""
    loggers = logging.getLogger("azure"), logging.getLogger("azure.servicebus")
    if not any(logger.level for logger in loggers):
        loggers[-1].setLevel(logging.WARNING)
