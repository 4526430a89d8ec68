"""Creates and deletes topics, subscriptions and their filters. Every management call is here."""

import contextlib
import hashlib
import logging
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Self

from aiohttp import ClientSession, TCPConnector
from azure.core.exceptions import HttpResponseError
from azure.core.pipeline.transport import AioHttpTransport
from azure.servicebus.aio.management import ServiceBusAdministrationClient
from azure.servicebus.management import CorrelationRuleFilter, TrueRuleFilter

from triggers._runtime.credentials import as_async
from triggers._runtime.log import get_logger
from triggers.bus import TRIGGER_LIFE
from triggers.servicebus.sdk import reduce_sdk_logging, tls_context
from triggers.servicebus.settings import TEMPORARY_NAME, TopicSettings

log = get_logger("wakeq.bus")

ABANDONED_AFTER = timedelta(minutes=5)  # The least that Azure allows.
_MATCH_ALL = "$Default"
_NOT_FOUND, _CONFLICT = 404, 409
_NO_SPANS: dict[str, Any] = {"tracing_options": {"enabled": False}}


class _Transport(AioHttpTransport):
    """Notes the service's time, so that this machine's clock does not matter."""

    def __init__(self, settings: TopicSettings) -> None:
        session = ClientSession(
            connector=TCPConnector(ssl=tls_context()), trust_env=True, auto_decompress=False
        )
        timeout = settings.timing.request
        super().__init__(session=session, connection_timeout=timeout, read_timeout=timeout)
        self.service_time = datetime.now(UTC)

    async def send(self, request: Any, **options: Any) -> Any:
        response = await super().send(request, **options)
        if date := response.headers.get("Date"):
            self.service_time = parsedate_to_datetime(date)
        return response


class ManagementClient:
    """A short-lived management client. It raises the SDK's errors."""

    def __init__(self, settings: TopicSettings) -> None:
        reduce_sdk_logging()
        self._topic, self._transport = settings.topic, _Transport(settings)
        options: dict[str, Any] = {
            "retry_total": 0,
            "transport": self._transport,
            "logger": logging.getLogger("azure.servicebus.management"),
        }
        client = ServiceBusAdministrationClient
        if settings.connection_string:
            self._client = client.from_connection_string(settings.connection_string, **options)
        else:
            self._client = client(settings.host, as_async(settings.credential), **options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._client.close()

    async def ensure_topic(self) -> None:
        with _ignoring(_CONFLICT):
            await self._client.create_topic(self._topic)

    async def ensure_subscription(
        self, name: str, subjects: Collection[str] | None, *, exactly: bool
    ) -> None:
        """Unless `exactly`, a subscription that exists keeps the other filters that it has."""
        if await self._create_subscription(name):
            present, exactly = {_MATCH_ALL}, True
        else:
            present = {rule.name async for rule in self._client.list_rules(self._topic, name)}
        wanted = _filters(subjects)
        # A conflict is not ignored here: it may mean "busy with another change", not "exists".
        for rule in wanted.keys() - present:
            await self._client.create_rule(self._topic, name, rule, filter=wanted[rule])
        for rule in present - wanted.keys() if exactly else ():
            with _ignoring(_NOT_FOUND):
                await self._client.delete_rule(self._topic, name, rule)

    async def _create_subscription(self, name: str) -> bool:
        """Returns False if it was there already."""

        async def create() -> bool:
            with _ignoring(_CONFLICT):
                await self._client.create_subscription(
                    self._topic,
                    name,
                    default_message_time_to_live=timedelta(seconds=TRIGGER_LIFE),
                    auto_delete_on_idle=ABANDONED_AFTER if TEMPORARY_NAME.fullmatch(name) else None,
                )
                return True
            return False

        with _ignoring(_NOT_FOUND):
            return await create()
        await self.ensure_topic()
        return await create()

    async def delete_subscription(self, name: str) -> None:
        with _ignoring(_NOT_FOUND):
            await self._client.delete_subscription(self._topic, name)

    async def unread_subscriptions(self) -> list[tuple[str, int]]:
        """Those that hold messages and have not been read lately, each with its count."""
        listing: Any = self._client.list_subscriptions_runtime_properties(self._topic, **_NO_SPANS)
        subscriptions = []
        with _ignoring(_NOT_FOUND):
            subscriptions = [found async for found in listing if found.total_message_count]
        return [
            (found.name, found.total_message_count)
            for found in subscriptions
            if self._transport.service_time - _last_used(found) > ABANDONED_AFTER
        ]

    async def delete_abandoned_subscriptions(self) -> None:
        """Delete temporary subscriptions that hold triggers and that nobody reads.

        Azure may count each arriving trigger as activity, and so never delete them itself. If an
        owner is alive after all, it creates its subscription again and checks its queues.
        """
        for name, _ in await self.unread_subscriptions():
            if TEMPORARY_NAME.fullmatch(name):
                log.info("Removing the subscription %s, whose process is gone", name)
                await self.delete_subscription(name)


def _last_used(subscription: Any) -> datetime:
    """A subscription that was never read has no time of access, or one in the year 1."""
    times: list[datetime] = [subscription.accessed_at_utc, subscription.created_at_utc]
    return max(time.replace(tzinfo=time.tzinfo or UTC) for time in times if time)


def _filters(subjects: Collection[str] | None) -> dict[str, Any]:
    """Filters by rule name. A name is a hash, as a subject may be too long or hold a slash."""
    if subjects is None:
        return {_MATCH_ALL: TrueRuleFilter()}
    return {
        hashlib.sha256(subject.encode()).hexdigest()[:32]: CorrelationRuleFilter(label=subject)
        for subject in subjects
    }


@contextlib.contextmanager
def _ignoring(status: int) -> Iterator[None]:
    try:
        yield
    except HttpResponseError as error:
        if error.status_code != status:
            raise
