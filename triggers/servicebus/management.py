"""Creates and deletes topics, subscriptions and their rules. Every management call is here."""

import base64
import contextlib
import hmac
import logging
import time
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Self
from urllib.parse import quote_plus

from aiohttp import ClientSession, TCPConnector
from azure.core.credentials import AccessToken
from azure.core.exceptions import HttpResponseError
from azure.core.pipeline.transport import AioHttpTransport
from azure.servicebus.aio.management import ServiceBusAdministrationClient

from triggers._runtime.credentials import as_async
from triggers._runtime.log import get_logger
from triggers.bus import TRIGGER_LIFE
from triggers.servicebus.network import https_proxy, tls_context
from triggers.servicebus.rules import MATCH_ALL, replace_rules, rules_for
from triggers.servicebus.sdk import reduce_sdk_logging
from triggers.servicebus.settings import TEMPORARY_NAME, TopicSettings

log = get_logger("wakeq.bus")

ABANDONED_AFTER = timedelta(minutes=5)  # The least that Azure allows.
_SIGNATURE_LIFE = 3600
_NOT_FOUND, _CONFLICT = 404, 409
_NO_SPANS: dict[str, Any] = {"tracing_options": {"enabled": False}}


class _SignatureCredential:
    """Gives the connection string's signature, or signs for the topic with its key.

    The SDK would sign for the whole namespace, which a topic's own key may not do.
    """

    def __init__(self, settings: TopicSettings) -> None:
        self._settings = settings

    async def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        part = self._settings.connection_string_part
        expiry = int(time.time()) + _SIGNATURE_LIFE
        if signature := part("SharedAccessSignature"):
            return AccessToken(signature, expiry)
        audience = quote_plus(f"https://{self._settings.host}/{self._settings.topic}")
        key, policy = part("SharedAccessKey") or "", part("SharedAccessKeyName")
        digest = hmac.digest(key.encode(), f"{audience}\n{expiry}".encode(), "sha256")
        signed = quote_plus(base64.b64encode(digest))
        token = f"SharedAccessSignature sr={audience}&sig={signed}&se={expiry}&skn={policy}"
        return AccessToken(token, expiry)


class _Transport(AioHttpTransport):  # type: ignore[misc]  # azure-core exports it untyped.
    """HTTPS to the namespace. Notes the service's time, as this machine's clock may be wrong."""

    def __init__(self, settings: TopicSettings) -> None:
        proxy = https_proxy(settings.host)
        session = ClientSession(
            proxy=proxy.geturl() if proxy else None,
            connector=TCPConnector(ssl=tls_context()),
            auto_decompress=False,
        )
        timeout = settings.timing.request
        super().__init__(session=session, connection_timeout=timeout, read_timeout=timeout)
        self.service_time = datetime.now(UTC)

    async def send(self, request: Any, **options: Any) -> Any:
        # The SDK calls every token a bearer token, and the service refuses a signature sent so.
        if request.headers["Authorization"].startswith("Bearer SharedAccessSignature "):
            request.headers["Authorization"] = request.headers["Authorization"].split(" ", 1)[1]
        response = await super().send(request, **options)
        if date := response.headers.get("Date"):
            self.service_time = parsedate_to_datetime(date)
        return response


class ManagementClient:
    """A short-lived management client. It raises the SDK's errors."""

    def __init__(self, settings: TopicSettings) -> None:
        reduce_sdk_logging()
        self._topic, self._transport = settings.topic, _Transport(settings)
        credential: Any = _SignatureCredential(settings)
        self._client = ServiceBusAdministrationClient(
            settings.host,
            credential if settings.connection_string else as_async(settings.credential),
            retry_total=0,
            transport=self._transport,
            logger=logging.getLogger("azure.servicebus.management"),
        )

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
        """Unless `exactly`, a subscription that exists goes on taking what it took before."""
        if await self._create_subscription(name):
            wanted, replaced = rules_for(subjects), {MATCH_ALL}
        else:
            present = [rule async for rule in self._client.list_rules(self._topic, name)]
            wanted, replaced = replace_rules(present, subjects, exactly=exactly)
        # The new rule comes first, so that no trigger is missed. A conflict is not ignored here:
        # it may mean "busy with another change", not "exists".
        for rule in wanted.keys() - replaced:
            await self._client.create_rule(self._topic, name, rule, filter=wanted[rule])
        for rule in replaced - wanted.keys():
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

    async def has_more_subscriptions_than(self, most: int) -> bool:
        seen = 0
        async for _ in self._client.list_subscriptions(self._topic, **_NO_SPANS):
            if (seen := seen + 1) > most:
                return True
        return False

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
    return max(each.replace(tzinfo=each.tzinfo or UTC) for each in times if each)


@contextlib.contextmanager
def _ignoring(status: int) -> Iterator[None]:
    try:
        yield
    except HttpResponseError as error:
        if error.status_code != status:
            raise
