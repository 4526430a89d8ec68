"""Reads which bus to use."""

import os
import re
from pathlib import Path
from typing import Any

from triggers._runtime.credentials import default_credential
from triggers.bus import BusAddress
from triggers.errors import ConfigurationError
from triggers.local import LocalBusAddress
from triggers.servicebus import ServiceBusAddress

BusSetting = str | os.PathLike[str] | BusAddress

_BUS_CHOICES = (
    "Set WAKEQ_BUS (or pass bus=) to a Service Bus connection string, a namespace host such as "
    "name.servicebus.windows.net, a folder such as ./.wakeq for the local bus, or none to poll."
)

_ROOTED_PATH = re.compile(r"[/\\.~]|[A-Za-z]:[/\\]")
_RELATIVE_PATH = re.compile(r"[\w -]+[/\\][^=;:$%]*")
# A key pasted on its own may begin with a slash.
_HOLDS_A_KEY = re.compile(r"(?i)(AccountKey|SharedAccess\w+|sig)=|^[a-z0-9+/]{40,}==?$")
_NAMESPACE = re.compile(r"(?i)(?:(?:sb|amqps|https)://)?([\w-]+\.servicebus\.[\w.-]+)(?::443)?/?")
_TOPIC = re.compile(r"[a-z0-9]([a-z0-9._-]{0,258}[a-z0-9])?")


def setting(given: Any, variable: str) -> Any:
    """The argument, or else the environment variable, without any quotes or spaces around it."""
    value = os.environ.get(variable) if given is None else given
    if isinstance(value, str):
        return value.strip("\ufeff \t\r\n'\"") or None
    return value


def as_folder(value: object) -> Path | None:
    """The folder that a setting names. A bare word counts only if that folder exists."""
    if isinstance(value, str):
        exists = "=" not in value and os.path.isdir(value)
        if not (exists or _ROOTED_PATH.match(value) or _RELATIVE_PATH.fullmatch(value)):
            return None
        if _HOLDS_A_KEY.search(value):
            return None
    elif not isinstance(value, os.PathLike):
        return None
    return Path(value).expanduser().resolve()


def choose_bus(
    bus: BusSetting | None,
    *,
    topic: str | None = None,
    credential: object = None,
    create: bool = True,
    subscription: str | None = None,
    websockets: bool = False,
    default_folder: Path | None = None,
) -> BusAddress | None:
    """The bus that the arguments or the environment name; None for `none`."""
    value = setting(bus, "WAKEQ_BUS") or default_folder
    name = (setting(topic, "WAKEQ_TOPIC") or "wakeq-triggers").lower()
    if not _TOPIC.fullmatch(name):
        raise ConfigurationError(
            f"{name[:80]!r} is no topic name: use up to 260 letters, digits, dots, hyphens and "
            "underscores, with a letter or digit at each end"
        )
    if value is None:
        raise ConfigurationError(f"No bus is named. {_BUS_CHOICES}")
    if hasattr(value, "connect"):
        address: BusAddress = value
        return address
    if isinstance(value, str) and value.lower() == "none":
        return None
    if folder := as_folder(value):
        return LocalBusAddress(folder, name)
    if isinstance(value, str) and (host := _NAMESPACE.fullmatch(value)):
        value, credential = host[1].lower(), credential or default_credential("WAKEQ_BUS")
    elif not isinstance(value, str) or "=" not in value:
        raise ConfigurationError(f"The bus setting is none of the known forms. {_BUS_CHOICES}")
    return ServiceBusAddress(value, name, credential, create, subscription, websockets)
