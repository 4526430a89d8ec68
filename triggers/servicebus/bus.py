"""Sends to a Service Bus topic and subscribes to it, and recovers when a link fails."""

import asyncio
import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Collection
from datetime import timedelta
from typing import NoReturn, TypeVar

from azure.servicebus import ServiceBusMessage

from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks
from triggers.bus import TRIGGER_LIFE, Receiver
from triggers.errors import ConfigurationError, Throttled, Unavailable, WakeqError
from triggers.servicebus.errors import EntityMissing, LinkRefused, TooManySubscriptions, translate
from triggers.servicebus.management import ManagementClient
from triggers.servicebus.sdk import ReceiveLink, SendLink, UnsupportedSdk, with_timeout
from triggers.servicebus.settings import FEW_SUBSCRIPTIONS, TopicSettings

T = TypeVar("T")

log = get_logger("wakeq.bus")

_MANAGEMENT_ATTEMPTS = 4
# A link that lasted this many seconds resets the reconnection backoff.
_STABLE_AFTER = 1.0


class _Access:
    """Tells a wrong setting from a refusal that may pass.

    Azure sometimes refuses a good token, and a changed role or key takes minutes to spread.
    """

    def __init__(self, settings: TopicSettings) -> None:
        self._settings = settings
        self._has_worked = False
        self._refused_since: float | None = None

    def note_credential_accepted(self) -> None:
        self._has_worked = True

    def note_link_opened(self) -> None:
        self._has_worked, self._refused_since = True, None

    def translate(self, error: Exception) -> WakeqError:
        return translate(error, self._settings, has_worked=self._has_worked)

    def may_pass(self, refusal: ConfigurationError) -> bool:
        """Whether to try again. The time runs from the first refusal since a link opened."""
        if isinstance(refusal, EntityMissing) and self._settings.create:
            return True  # It was deleted just now, or is still being created.
        if not self._has_worked or isinstance(refusal, UnsupportedSdk):
            return False
        if self._refused_since is None:
            self._refused_since = monotonic()
        return monotonic() - self._refused_since < self._settings.timing.refusal


class ServiceBus:
    """A `Bus`. Sends share one link, and each subscription has its own.

    Sending needs a management call only if the topic is missing, so the Send right is enough.
    """

    def __init__(self, settings: TopicSettings) -> None:
        self._settings, self._timing = settings, settings.timing
        self._lock = asyncio.Lock()  # The SDK's sender serves one task at a time.
        self._link: SendLink | None = None
        self._access = _Access(settings)
        self._close_count = 0

    async def open(self) -> None:
        await self._send_with_timeout(None)

    async def send(self, subject: str, body: bytes) -> None:
        time_to_live = timedelta(seconds=TRIGGER_LIFE)
        message_id = os.urandom(16).hex()  # A topic that detects duplicates drops a reused id.
        await self._send_with_timeout(
            ServiceBusMessage(
                body, subject=subject, message_id=message_id, time_to_live=time_to_live
            )
        )

    async def is_costly(self) -> bool:
        """Each subscription adds to a send's credits. Counting them needs the Manage right."""
        if not self._settings.create:
            return False
        try:
            async with ManagementClient(self._settings) as management:
                return await management.has_more_subscriptions_than(FEW_SUBSCRIPTIONS)
        except Exception as error:
            failure = translate(error, self._settings, has_worked=True)
            log.debug("Could not count the topic's subscriptions: %s", failure)
            return isinstance(failure, Throttled)

    async def subscribe(self, subjects: Collection[str] | None, receiver: Receiver) -> None:
        await _Subscriber(self._settings, subjects, receiver).run()

    async def close(self) -> None:
        self._close_count += 1
        await self._drop_link()

    async def _drop_link(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def _send_with_timeout(self, message: ServiceBusMessage | None) -> None:
        """With no message, only open the link."""
        try:
            await with_timeout(self._timing.send, self._send_when_free(message, self._close_count))
        except Exception as error:
            failure = self._access.translate(error)
            if isinstance(failure, ConfigurationError) and self._access.may_pass(failure):
                failure = Unavailable(str(failure))
            raise failure from None

    async def _send_when_free(self, message: ServiceBusMessage | None, close_count: int) -> None:
        async with self._lock:
            if self._link and (message is None or await self._sent_on_reused_link(message)):
                return
            if close_count == self._close_count:
                self._link = await self._connect()
            # If `close` was called meanwhile, nobody else would close the new link.
            if close_count != self._close_count:
                await self._drop_link()
            if message:
                await self._send(message)

    async def _sent_on_reused_link(self, message: ServiceBusMessage) -> bool:
        """Azure closes idle links, and a sender finds that out only when it next sends."""
        try:
            await with_timeout(self._timing.reused_link, self._send(message))
        except Throttled:
            raise
        except Exception:
            return False
        return True

    async def _send(self, message: ServiceBusMessage) -> None:
        if not (link := self._link):
            raise Unavailable("The connection to the bus was closed")
        try:
            await link.send(message)
        except BaseException as error:
            if isinstance(error, Exception) and link.is_open():
                failure = self._access.translate(error)
                if isinstance(failure, Throttled):
                    raise failure from None  # A new connection would only add to the load.
            await self._drop_link()
            raise

    async def _connect(self) -> SendLink:
        try:
            return await self._open_link()
        except LinkRefused:
            if not self._settings.create:
                raise
        async with ManagementClient(self._settings) as management:
            await management.ensure_topic()
        self._access.note_credential_accepted()
        return await self._open_link()

    async def _open_link(self) -> SendLink:
        link = SendLink(self._settings)
        try:
            await link.open()
        except BaseException as error:
            await link.close()
            if isinstance(error, Exception):
                raise self._access.translate(error) from None
            raise
        self._access.note_link_opened()
        return link


class _Subscriber:
    """Holds one subscription until it is cancelled.

    1. Create the subscription and its rule, unless the user has.
    2. Open a link, and only then report a link-up.
    3. Receive. Whenever nothing has come for a while, check that the link still works.
    4. When it fails, report a link-down, wait, and go back to 2, or to 1 if it was refused.
    5. At the end, delete the subscription if it is a temporary one.
    """

    def __init__(
        self, settings: TopicSettings, subjects: Collection[str] | None, receiver: Receiver
    ) -> None:
        if not settings.create and not settings.subscription:
            raise ConfigurationError(
                "With create=False wakeq makes no subscription, so listening needs subscription= "
                f"to name one on the topic {settings.topic!r}, made beforehand for this process"
            )
        self._settings, self._timing, self._receiver = settings, settings.timing, receiver
        self._subjects = None if subjects is None else frozenset(subjects)
        self._name = settings.subscription or f"wakeq-{os.urandom(16).hex()}"
        self._needs_creating = settings.create
        self._access = _Access(settings)
        self._cleaned_at = -math.inf
        self._up_since: float | None = None
        self._cleanup = Tasks()

    async def run(self) -> NoReturn:
        try:
            await self._stay_subscribed()
        finally:
            await self._cleanup.cancel()
            if not self._settings.subscription:
                with contextlib.suppress(Exception):  # If this fails, Azure deletes it later.
                    await with_timeout(self._timing.unsubscribe, self._delete())

    async def _stay_subscribed(self) -> NoReturn:
        failures = 0
        while True:
            self._up_since = None
            try:
                await self._receive_until_failure()
            except Exception as error:
                failure = self._access.translate(error)
            if isinstance(failure, ConfigurationError) and not self._access.may_pass(failure):
                raise failure
            if isinstance(failure, LinkRefused):  # The subscription may have been deleted.
                self._needs_creating = self._settings.create
            self._receiver.on_link_down(str(failure))
            cleanup_is_due = monotonic() - self._cleaned_at > self._timing.cleanup_at_quota
            if isinstance(failure, TooManySubscriptions) and cleanup_is_due:
                await self._clean_up()
            if self._up_since is not None and monotonic() - self._up_since > _STABLE_AFTER:
                failures = 0
            failures += 1
            await asyncio.sleep(self._timing.reconnect.delay(failures))

    async def _receive_until_failure(self) -> NoReturn:
        timeout = self._timing.request
        if self._needs_creating:
            # That is a few calls, and one more for each rule that an existing subscription loses.
            await with_timeout(timeout * (3 + len(self._subjects or ())), self._create())
            self._needs_creating = False
            self._access.note_credential_accepted()
        link = ReceiveLink(self._settings, self._name, self._timing.quiet)
        try:
            await with_timeout(timeout, link.open())
            self._access.note_link_opened()
            self._up_since = monotonic()
            self._receiver.on_link_up()
            self._start_cleanup()
            while True:
                received = await with_timeout(self._timing.quiet + timeout, link.receive())
                if received is None:
                    await with_timeout(timeout, link.check_alive())
                    continue
                subject, body = received
                # A subscription that is new, or the user's own, may let other subjects through.
                if self._subjects is None or subject in self._subjects:
                    self._receiver.on_message(body)
        finally:
            await link.close()

    async def _create(self) -> None:
        async with ManagementClient(self._settings) as management:
            temporary = not self._settings.subscription
            await management.ensure_subscription(self._name, self._subjects, exactly=temporary)

    async def _delete(self) -> None:
        async with ManagementClient(self._settings) as management:
            await management.delete_subscription(self._name)

    def _start_cleanup(self) -> None:
        if self._settings.create and not self._cleanup:
            self._cleanup.spawn(self._clean_up_regularly())

    async def _clean_up_regularly(self) -> NoReturn:
        while True:
            await self._clean_up()
            await asyncio.sleep(self._timing.cleanup_interval)

    async def _clean_up(self) -> None:
        """Each call has its own timeout, and a failure only leaves the work for next time."""
        try:
            async with ManagementClient(self._settings) as management:
                await management.delete_abandoned_subscriptions()
        except Exception as error:
            log.debug("Could not look for dead subscriptions: %s", self._access.translate(error))
        self._cleaned_at = monotonic()


async def provision(settings: TopicSettings, subjects: Collection[str] | None) -> None:
    async def create(management: ManagementClient) -> None:
        await management.ensure_topic()
        if settings.subscription:
            await management.ensure_subscription(settings.subscription, subjects, exactly=True)

    await _manage_with_retries(settings, create)


async def unread_subscriptions(settings: TopicSettings) -> list[tuple[str, int]]:
    return await _manage_with_retries(settings, ManagementClient.unread_subscriptions)


async def _manage_with_retries(
    settings: TopicSettings, action: Callable[[ManagementClient], Awaitable[T]]
) -> T:
    attempt = 1
    while True:
        try:
            async with ManagementClient(settings) as management:
                return await action(management)
        except Exception as error:
            failure = translate(error, settings, has_worked=False)
        if attempt == _MANAGEMENT_ATTEMPTS or not isinstance(failure, Unavailable):
            raise failure
        await asyncio.sleep(settings.timing.reconnect.delay(attempt))
        attempt += 1
