"""Creates and removes topics, subscriptions and their filters. Every management call is here."""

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
from triggers.servicebus.address import TEMPORARY_NAME, ServiceBusAddress
from triggers.servicebus.links import quieten_sdk, tls_context

log = get_logger("wakeq.bus")

ABANDONED_AFTER = timedelta(minutes=5)  # The least that Azure allows.
_MATCH_ALL = "$Default"
_NOT_FOUND, _CONFLICT = 404, 409


class Entities:
    """A short-lived management client. It raises the SDK's errors."""

    def __init__(self, address: ServiceBusAddress, patience: float) -> None:
        quieten_sdk()
        self._topic = address.topic
        session = ClientSession(
            connector=TCPConnector(ssl=tls_context()), trust_env=True, auto_decompress=False
        )
        options: dict[str, Any] = {
            "retry_total": 0,
            "transport": AioHttpTransport(
                session=session, connection_timeout=patience, read_timeout=patience
            ),
            "logger": logging.getLogger("azure.servicebus.management"),
        }
        client = ServiceBusAdministrationClient
        if address.connection_string:
            self._client = client.from_connection_string(address.connection_string, **options)
        else:
            self._client = client(address.host, as_async(address.credential), **options)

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

    async def remove(self, name: str) -> None:
        with _ignoring(_NOT_FOUND):
            await self._client.delete_subscription(self._topic, name)

    async def remove_dead(self) -> None:
        """Remove temporary subscriptions that hold triggers and that nobody reads.

        Arriving triggers may keep those from deleting themselves. Were one alive after all, its
        owner would make it again and check its queues.
        """
        listing = self._client.list_subscriptions_runtime_properties(self._topic)
        accessed = [(each, at) async for each in listing if (at := each.accessed_at_utc)]
        # The latest access stands for "now", so that this machine's clock does not matter.
        now = max((at for _, at in accessed), default=None)
        for each, at in accessed:
            unread = now and now - at > ABANDONED_AFTER and each.total_message_count
            if unread and TEMPORARY_NAME.fullmatch(each.name):
                log.info("Removing the subscription %s, whose process is gone", each.name)
                await self.remove(each.name)


def _filters(subjects: Collection[str] | None) -> dict[str, Any]:
    """By rule name, which is too short and too plain to hold a subject."""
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
