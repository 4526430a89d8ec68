"""AMQP links, and the workarounds that they need. All use of the SDK's private parts is here."""

import asyncio
import contextlib
import functools
import logging
import operator
import sys
import uuid
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import unquote

from azure.servicebus import ServiceBusMessage, ServiceBusReceiveMode, TransportType
from azure.servicebus import __version__ as sdk_version
from azure.servicebus.aio import ServiceBusClient, ServiceBusReceiver
from azure.servicebus.amqp import AmqpMessageBodyType
from azure.servicebus.exceptions import ServiceBusServerBusyError

from triggers._runtime.credentials import as_async
from triggers.errors import ConfigurationError
from triggers.servicebus.network import https_proxy, tls_context
from triggers.servicebus.settings import TopicSettings

T = TypeVar("T")

_SOCKET_TIMEOUT = 5.0  # An idle receiver wakes this often; the default costs 0.2% of a core.
_PREFETCH = 32  # With none, the SDK starts a keep-alive task whatever it is told.
_CLOSE_TIMEOUT = 0.25
_CANCEL_INTERVAL = 0.05
_RECEIVER_NAME = "wakeq-receiver-"


class UnsupportedSdk(ConfigurationError):
    """The installed SDK lacks a private part that this file uses."""


class TokenRefused(Exception):
    """The service did not accept the token for a link. The status says why."""

    def __init__(self, status: int, description: str) -> None:
        super().__init__(f"{status} {description}")
        self.status = status


def _require(owner: object, *names: str) -> None:
    """Check private parts as a link opens. Later, a missing one would look like an outage."""
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise UnsupportedSdk(
                f"wakeq cannot use azure-servicebus {sdk_version}, which lacks {name}. Upgrade "
                "wakeq, or install azure-servicebus==7.15.0."
            ) from None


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


class Link:
    """One link, on a connection of its own.

    After any error, close it and make another. If it were used again, the SDK would reconnect
    without saying so, and nobody would know that messages may have been missed.
    """

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._amqp: Any = None
        self._connection: Any = None
        self._refusal: TokenRefused | None = None

    async def open(self) -> None:
        # The SDK makes its AMQP client while it opens, and forgets it on a failure. We catch the
        # client as it is made, to speed up its handshake and to be able to close its socket.
        _require(self._handler, "_create_handler", "_handler")
        handler, create = self._handler, self._handler._create_handler

        def create_and_keep(auth: object) -> None:
            create(auth)
            _require(handler._handler, "client_ready_async", "_connection", "_shutdown")
            self._amqp = handler._handler
            self._amqp.client_ready_async = self._handshake

        handler._create_handler = create_and_keep
        try:
            await handler.__aenter__()
        except Exception:
            if self._refusal:
                raise self._refusal from None
            raise
        finally:
            del handler._create_handler
            if self._amqp:
                del self._amqp.client_ready_async

    async def _handshake(self) -> bool:
        """Replaces the SDK's loop, which sleeps 50 ms after each of a dozen frames."""
        _require(self._amqp, "_connection._transport")
        self._connection = self._amqp._connection
        self._note_token_refusals()
        while not await type(self._amqp).client_ready_async(self._amqp):
            await asyncio.sleep(0)
        return True

    def _note_token_refusals(self) -> None:
        """The SDK drops the status, which tells a wrong key from a missing topic or an outage."""
        _require(self._amqp, "_cbs_authenticator._on_execute_operation_complete")
        authenticator = self._amqp._cbs_authenticator
        on_answer = authenticator._on_execute_operation_complete

        async def note(
            result: object, status: int | None, text: bytes | None, *rest: Any, **options: Any
        ) -> None:
            if status and status >= HTTPStatus.BAD_REQUEST:
                self._refusal = TokenRefused(status, (text or b"").decode(errors="replace"))
            await on_answer(result, status, text, *rest, **options)

        authenticator._on_execute_operation_complete = note

    def is_open(self) -> bool:
        return not self._amqp._shutdown

    async def close(self) -> None:
        """Quick, and never fails. The SDK leaves a broken or half-open connection's socket open."""
        connection = self._connection or (self._amqp and self._amqp._connection)
        try:
            with contextlib.suppress(Exception):
                await with_timeout(_CLOSE_TIMEOUT, self._handler.close())
        finally:
            transport = getattr(connection, "_transport", None)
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
                client_identifier=f"{_RECEIVER_NAME}{uuid.uuid4()}",
                prefetch_count=_PREFETCH,
                keep_alive=0,  # Its task would read frames too, and hold messages for 200 ms.
                socket_timeout=min(_SOCKET_TIMEOUT, quiet),
            )
        )

    async def open(self) -> None:
        _stop_receiver_spans()
        await super().open()
        _require(self._amqp, "_session.links", "_link._received_delivery_tags")
        _require(self._amqp._link, "current_link_credit", "link_credit", "flow")

    async def receive(self) -> tuple[str | None, bytes] | None:
        """The next subject and body, or None if nothing came for `quiet` seconds."""
        messages = await self._handler.receive_messages(1, max_wait_time=self._quiet)
        if not messages:
            if not self.is_open():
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
        self._message_is_waiting = False
        try:
            self._message_is_waiting = bool(await self._handler.peek_messages(1))
        except ServiceBusServerBusyError:
            if not self.is_open():  # Otherwise "busy" is an answer, and so the link works.
                raise
        await self._refill_reply_links()

    async def _refill_reply_links(self) -> None:
        """The SDK lets the service send 10,000 answers on such a link, and never any more."""
        for link in list(self._amqp._session.links.values()):
            if isinstance(link, type(self._amqp._link)) and link is not self._amqp._link:
                link._received_delivery_tags.clear()
                if link.current_link_credit <= link.link_credit // 2:
                    await link.flow()


@functools.cache
def _stop_receiver_spans() -> None:
    """The SDK makes a span for every receive and peek, even an empty one, and has no switch.

    The application's own receivers keep their spans.
    """
    module: Any = sys.modules[ServiceBusReceiver.__module__]
    _require(module, "receive_trace_context_manager")
    make_span = module.receive_trace_context_manager

    def span_unless_ours(receiver: ServiceBusReceiver, *arguments: Any, **options: Any) -> Any:
        if receiver.client_identifier.startswith(_RECEIVER_NAME):
            return contextlib.nullcontext()
        return make_span(receiver, *arguments, **options)

    module.receive_trace_context_manager = span_unless_ours


def _client(settings: TopicSettings) -> ServiceBusClient:
    reduce_sdk_logging()
    options: dict[str, Any] = {
        "retry_total": 0,
        "ssl_context": tls_context(),
        "transport_type": TransportType.AmqpOverWebsocket
        if settings.websockets
        else TransportType.Amqp,
    }
    uses_tls = settings.connection_string_part("UseDevelopmentEmulator") != "true"
    if uses_tls and (proxy := https_proxy(settings.host)):
        options["transport_type"] = TransportType.AmqpOverWebsocket  # A proxy passes no plain AMQP.
        options["http_proxy"] = {
            "proxy_hostname": f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}",
            "proxy_port": None,  # The SDK then takes the host name as the whole URL.
            "username": unquote(proxy.username or ""),
            "password": unquote(proxy.password or ""),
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
