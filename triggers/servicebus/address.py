"""Says which Service Bus topic to use, and how."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from triggers._runtime.credentials import as_async
from triggers.bus import Bus
from triggers.errors import ConfigurationError
from triggers.servicebus.connection_string import read_connection_string
from triggers.servicebus.timing import Timing

TEMPORARY_NAME = re.compile(r"wakeq-[0-9a-f]{32}")
"""Subscriptions that belong to one process, and that others may remove once it is gone."""

_HOST = re.compile(r"[\w.-]+(:\d{1,5})?")
_SUBSCRIPTION = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,48}[A-Za-z0-9])?")


@dataclass(frozen=True)
class ServiceBusAddress:
    """`endpoint` is a connection string, or a namespace's host if there is a `credential`.

    A connection string's own key is used even if there is a credential, which may be for storage.
    """

    endpoint: str = field(repr=False)
    topic: str
    credential: Any = field(default=None, repr=False)
    create: bool = True
    subscription: str | None = None
    websockets: bool = False
    timing: Timing = field(default=Timing(), repr=False, kw_only=True)
    host: str = field(init=False)
    connection_string: str | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        host, tidied = self.endpoint, None
        if "=" in self.endpoint:
            host, tidied = read_connection_string(self.endpoint, self.topic)
        elif self.credential is None or not _HOST.fullmatch(host):
            raise ConfigurationError(
                "Service Bus needs a connection string, or else a namespace host such as "
                "name.servicebus.windows.net together with credential="
            )
        else:
            as_async(self.credential)  # Refuses anything but a token credential.
        object.__setattr__(self, "host", host)
        object.__setattr__(self, "connection_string", tidied)
        if self.subscription is not None and not _SUBSCRIPTION.fullmatch(self.subscription):
            raise ConfigurationError(
                f"{self.subscription[:80]!r} is no subscription name: use up to 50 letters, "
                "digits, dots, hyphens and underscores, with a letter or digit at each end"
            )
        if TEMPORARY_NAME.fullmatch((self.subscription or "").lower()):
            raise ConfigurationError(
                f"{self.subscription!r} is named like wakeq's temporary subscriptions, which get "
                "deleted; choose another name"
            )

    def connect(self) -> Bus:
        from triggers.servicebus.bus import ServiceBus

        return ServiceBus(self)

    async def provision(self, subjects: Collection[str] | None) -> None:
        """Create the topic, and the named subscription with filters for exactly `subjects`."""
        from triggers.servicebus.bus import provision

        await provision(self, subjects)
