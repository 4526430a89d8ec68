"""Reads which storage and which bus to use."""

import os
from dataclasses import dataclass
from typing import Literal, TypedDict, Unpack

from pubsub.stores.azure import AzureStorage
from pubsub.stores.base import Storage
from pubsub.stores.embedded import FolderStorage
from triggers._runtime.credentials import default_credential
from triggers.bus import BusAddress
from triggers.errors import ConfigurationError
from triggers.settings import BusSetting, as_folder, choose_bus, setting

_STORAGE_CHOICES = (
    "Set WAKEQ_STORAGE (or pass storage=) to an Azure Storage connection string, an account URL "
    "such as https://name.queue.core.windows.net, or a folder such as ./.wakeq for the embedded "
    "store."
)


class Options(TypedDict, total=False):
    """The arguments that publishers and listeners share. They override the environment."""

    storage: str | os.PathLike[str] | Storage | None
    bus: BusSetting | None
    topic: str | None
    credential: object
    create: bool
    websockets: bool
    records: bool | Literal["none"] | None


@dataclass(frozen=True)
class Settings:
    storage: Storage
    bus: BusAddress | None
    create: bool = True
    records: bool = True


def check_names(options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    for switch in ("create", "websockets"):
        if not isinstance(value := options.get(switch, True), bool):
            raise TypeError(f"{switch} must be True or False, not {value!r}")


def read_settings(*, subscription: str | None = None, **options: Unpack[Options]) -> Settings:
    check_names(options)
    value = setting(options.get("storage"), "WAKEQ_STORAGE")
    credential, create = options.get("credential"), options.get("create", True)
    folder = as_folder(value)
    storage = FolderStorage(folder) if folder else _azure_or_given(value, credential)
    bus = choose_bus(
        options.get("bus"),
        topic=options.get("topic"),
        credential=credential,
        create=create,
        subscription=subscription,
        websockets=options.get("websockets", False),
        default_folder=folder,
    )
    return Settings(storage, bus, create, _uses_records(options.get("records")))


def _uses_records(given: object) -> bool:
    value = setting(given, "WAKEQ_RECORDS")
    if value is None or isinstance(value, bool):
        return value is not False
    if isinstance(value, str) and value.lower() == "none":
        return False
    raise ConfigurationError(
        "The records setting is none of the known forms. Leave WAKEQ_RECORDS unset to use records, "
        "or set it to none (or pass records=False) to do without them."
    )


def _azure_or_given(value: str | Storage | None, credential: object) -> Storage:
    if value is None:
        raise ConfigurationError(f"No storage is named. {_STORAGE_CHOICES}")
    if not isinstance(value, str) and hasattr(value, "connect"):
        return value
    if isinstance(value, str) and value.lower().startswith(("https://", "http://")):
        if credential is None and "?" not in value:
            credential = default_credential("WAKEQ_STORAGE")
    elif not isinstance(value, str) or "=" not in value:
        raise ConfigurationError(
            f"The storage setting is none of the known forms. {_STORAGE_CHOICES}"
        )
    return AzureStorage.parse(value, credential)
