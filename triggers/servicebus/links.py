"""One AMQP link on its own connection. All use of the SDK's private parts on links is here."""

import asyncio
import contextlib
import functools
import logging
import os
import ssl
from typing import Any

import certifi
from azure.servicebus import ServiceBusMessage, ServiceBusReceiveMode, TransportType
from azure.servicebus.aio import ServiceBusClient
from azure.servicebus.amqp import AmqpMessageBodyType

from triggers._runtime.credentials import as_async
from triggers.servicebus.address import ServiceBusAddress
from triggers.servicebus.deadline import within

_SOCKET_TIMEOUT = 5.0  # An idle receiver wakes this often; the default costs 0.2% of a core.
_PREFETCH = 32  # With none, the SDK starts a keep-alive task whatever it is told.
_POLITE_CLOSE = 0.25


class Link:
    """After any error, close it and make another: used again, the SDK would reconnect silently."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._amqp: Any = None
        self._connection: Any = None

    async def open(self) -> None:
        handler, create = self._handler, self._handler._create_handler

        def create_and_keep(auth: object) -> None:
            create(auth)
            self._amqp = handler._handler
            self._amqp.client_ready_async = self._shake_hands

        handler._create_handler = create_and_keep
        try:
            await handler.__aenter__()
        finally:
            del handler._create_handler
            if self._amqp:
                del self._amqp.client_ready_async

    async def _shake_hands(self) -> bool:
        """Left to itself, the SDK sleeps 50 ms after each of a dozen frames."""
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
                await within(_POLITE_CLOSE, self._handler.close())
        finally:
            transport = connection and connection._transport
            if writer := getattr(transport, "writer", None):
                writer.transport.abort()
            if websocket_session := getattr(transport, "session", None):
                await websocket_session.close()


class SendLink(Link):
    def __init__(self, address: ServiceBusAddress) -> None:
        super().__init__(
            _client(address).get_topic_sender(
                address.topic, keep_alive=0, socket_timeout=_SOCKET_TIMEOUT
            )
        )

    async def send(self, message: ServiceBusMessage) -> None:
        await self._handler.send_messages(message)


class ReceiveLink(Link):
    def __init__(self, address: ServiceBusAddress, subscription: str, quiet: float) -> None:
        self._quiet = quiet
        self._is_owed_a_message = False
        super().__init__(
            _client(address).get_subscription_receiver(
                address.topic,
                subscription,
                receive_mode=ServiceBusReceiveMode.RECEIVE_AND_DELETE,
                prefetch_count=_PREFETCH,
                keep_alive=0,  # Its task would read frames too, and hold messages for 200 ms.
                socket_timeout=min(_SOCKET_TIMEOUT, quiet),
            )
        )

    async def receive(self) -> tuple[str | None, bytes] | None:
        """The next subject and body, or None after a quiet spell."""
        messages = await self._handler.receive_messages(1, max_wait_time=self._quiet)
        if not messages:
            if self._amqp._shutdown:
                raise ConnectionError("the receiver ended without an error")
            if self._is_owed_a_message:
                raise ConnectionError("the subscription holds messages but delivers none")
            return None
        self._is_owed_a_message = False
        self._amqp._link._received_delivery_tags.clear()  # Kept for a settlement that never comes.
        message = messages[0]
        is_data = message.body_type == AmqpMessageBodyType.DATA
        return message.subject, b"".join(message.body) if is_data else str(message.body).encode()

    async def prove_alive(self) -> None:
        """A round trip to the subscription on this very connection. No one else hears of it."""
        self._is_owed_a_message = bool(await self._handler.peek_messages(1))


def tls_context() -> ssl.SSLContext:
    return _tls(os.environ.get("SSL_CERT_FILE") or certifi.where())


@functools.cache
def _tls(certificates: str) -> ssl.SSLContext:
    """The SDK would parse every certificate again for each connection, on the event loop."""
    return ssl.create_default_context(cafile=certificates)


def _client(address: ServiceBusAddress) -> ServiceBusClient:
    quieten_sdk()
    options: dict[str, Any] = {
        "retry_total": 0,
        "ssl_context": tls_context(),
        "transport_type": TransportType.AmqpOverWebsocket
        if address.websockets
        else TransportType.Amqp,
    }
    if ":" in address.host:  # Otherwise the SDK ignores the port.
        options["custom_endpoint_address"] = f"sb://{address.host}"
    if address.connection_string:
        return ServiceBusClient.from_connection_string(address.connection_string, **options)
    return ServiceBusClient(address.host, as_async(address.credential), **options)


def quieten_sdk() -> None:
    """It logs dozens of lines a connection at INFO. A level that the user gave it is kept."""
    loggers = logging.getLogger("azure"), logging.getLogger("azure.servicebus")
    if not any(logger.level for logger in loggers):
        loggers[-1].setLevel(logging.WARNING)
