"""Creates and deletes topics, subscriptions and their filters. Every management call is here."""

import contextlib
import hashlib
import logging
from collections.abc import Collection, Iterator
from datetime import timedelta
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


class ManagementClient:
    """A short-lived management client. It raises the SDK's errors."""

    def __init__(self, settings: TopicSettings) -> None:
        reduce_sdk_logging()
        self._topic, timeout = settings.topic, settings.timing.request
        session = ClientSession(
            connector=TCPConnector(ssl=tls_context()), trust_env=True, auto_decompress=False
        )
        options: dict[str, Any] = {
            "retry_total": 0,
            "transport": AioHttpTransport(
                session=session, connection_timeout=timeout, read_timeout=timeout
            ),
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

    async def delete_abandoned_subscriptions(self) -> None:
        """Delete temporary subscriptions that hold triggers and that nobody reads.

        Azure may count each arriving trigger as activity, and so never delete them itself. If an
        owner is alive after all, it creates its subscription again and checks its queues.
        """
        listing: Any = self._client.list_subscriptions_runtime_properties(self._topic)
        subscriptions = [found async for found in listing if found.accessed_at_utc]
        # The latest access stands for "now", so that this machine's clock does not matter.
        now = max((found.accessed_at_utc for found in subscriptions), default=0)
        for subscription in subscriptions:
            unread = now - subscription.accessed_at_utc > ABANDONED_AFTER
            temporary = TEMPORARY_NAME.fullmatch(subscription.name)
            if temporary and unread and subscription.total_message_count:
                log.info("Removing the subscription %s, whose process is gone", subscription.name)
                await self.delete_subscription(subscription.name)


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
