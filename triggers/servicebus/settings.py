"""Checks the settings of a Service Bus topic, without importing the SDK."""

import re
from dataclasses import dataclass, field
from typing import Any

from triggers._runtime.backoff import Backoff
from triggers._runtime.credentials import as_async
from triggers.errors import ConfigurationError

TEMPORARY_NAME = re.compile(r"wakeq-[0-9a-f]{32}")
"""Subscriptions that belong to one process, and that others may remove once it is gone."""
FEW_SUBSCRIPTIONS = 12
"""Up to this many, a publisher can afford a trigger for each item of a slow stream."""

_HOST = re.compile(r"[\w.-]+(:\d{1,5})?")
_SUBSCRIPTION = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,48}[A-Za-z0-9])?")
_KNOWN_PARTS = (
    "Endpoint",
    "SharedAccessKeyName",
    "SharedAccessKey",
    "SharedAccessSignature",
    "UseDevelopmentEmulator",
)
_STORAGE_PARTS = {"accountname", "accountkey", "queueendpoint", "usedevelopmentstorage"}
_ENDPOINT = re.compile(r"(?i)(?:(?:sb|amqps|https)://)?([\w.-]+(?::\d{1,5})?)/?")
_FIX = "Copy it from the namespace's Shared access policies page in the Azure portal."


@dataclass(frozen=True, slots=True)
class Timing:
    """Timeouts and intervals, in seconds.

    A dead link is noticed within `quiet` + `request` + one socket timeout.
    """

    quiet: float = 30
    """A subscriber that has received nothing for this long checks that its link still works."""
    request: float = 20
    """The timeout for that check, for opening a receiver, and for each management call."""
    send: float = 10
    """The timeout for a whole send, including the wait behind others and any connecting."""
    reused_link: float = 3
    """The timeout for a send on a link that was already open. A new link is tried next."""
    unsubscribe: float = 2
    """The timeout for deleting the subscription at exit. Failing that, it deletes itself later."""
    cleanup_interval: float = 3600
    """How often a subscriber deletes the subscriptions that dead processes left behind."""
    cleanup_at_quota: float = 60
    """How often it does so while the topic has no room for its own subscription."""
    refusal: float = 600
    """Once access has worked, a refusal is treated as an outage until it has lasted this long."""
    reconnect: Backoff = Backoff(0.1, 10)  # noqa: RUF009


@dataclass(frozen=True)
class TopicSettings:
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
            host, tidied = _read_connection_string(self.endpoint, self.topic)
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

    def connection_string_part(self, name: str) -> str | None:
        return _split(self.connection_string or "").get(name.lower())


def _read_connection_string(text: str, topic: str) -> tuple[str, str]:
    """The host, and the string in a form that the SDK reads. No error quotes it: it holds a key."""
    parts = _split(text)
    if _STORAGE_PARTS & parts.keys():
        raise ConfigurationError(
            "The bus was given a Storage connection string, which belongs in WAKEQ_STORAGE. The "
            f"bus needs one for Service Bus, which starts with Endpoint=sb://. {_FIX}"
        )
    if "endpoint" not in parts:
        raise _invalid("has no Endpoint")
    if not (endpoint := _ENDPOINT.fullmatch(parts["endpoint"])):
        raise _invalid("has an Endpoint that is not like sb://name.servicebus.windows.net/")
    for name in ("SharedAccessKeyName", "SharedAccessKey"):
        if "sharedaccesssignature" not in parts and name.lower() not in parts:
            raise _invalid(f"has no {name}")
        if "sharedaccesssignature" in parts and name.lower() in parts:
            raise _invalid(f"has both a {name} and a SharedAccessSignature")
    entity = parts.get("entitypath", topic)
    if entity.lower() != topic.lower():
        raise ConfigurationError(
            f"The Service Bus connection string is only for the entity {entity[:80]!r} (its "
            f"EntityPath), but the topic is {topic!r}. Set WAKEQ_TOPIC (or topic=) to that name, "
            "or use a connection string of the whole namespace."
        )
    host = endpoint[1].lower()
    parts["endpoint"] = f"sb://{host}/"
    return host, ";".join(
        f"{key}={parts[key.lower()]}" for key in _KNOWN_PARTS if key.lower() in parts
    )


def _split(text: str) -> dict[str, str]:
    """The SDK's parsers refuse the spaces and empty parts that a pasted string often has."""
    parts = {}
    for part in filter(str.strip, text.split(";")):
        name, equals, value = part.partition("=")
        if not equals:
            raise _invalid("has a part that is not Name=value")
        if value.strip():
            parts[name.strip().lower()] = value.strip()
    return parts


def _invalid(problem: str) -> ConfigurationError:
    return ConfigurationError(f"The Service Bus connection string {problem}. {_FIX}")
