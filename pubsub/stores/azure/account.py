"""Reads a connection string or an account URL into an account, its endpoints and its secret."""

import base64
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, parse_qs, urlsplit

from triggers._runtime.credentials import as_async
from triggers.errors import ConfigurationError

EMULATOR_ACCOUNT = "devstoreaccount1"
EMULATOR_KEY = (  # Published by Microsoft; the same for every emulator.
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
)

_EMULATOR_PORTS = {"blob": 10000, "queue": 10001, "table": 10002}
_SERVICE_LABEL = re.compile(r"(?<=\.)(queue|blob|table|file|dfs)(?=\.)")
_PART_NAMES = {
    "accountkey",
    "accountname",
    "defaultendpointsprotocol",
    "developmentstorageproxyuri",
    "endpointsuffix",
    "sharedaccesssignature",
    "usedevelopmentstorage",
} | {
    f"{service}{role}endpoint"
    for service in ("blob", "queue", "table", "file")
    for role in ("", "secondary")
}


@dataclass(frozen=True)
class Account:
    """Where an account is, and its secret: exactly one of `key`, `sas` and `credential`."""

    account: str
    queue_endpoint: str
    blob_endpoint: str | None
    table_endpoint: str | None
    key: str | None = field(default=None, repr=False)
    sas: str | None = field(default=None, repr=False)
    credential: object = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str, credential: object = None) -> Self:
        """Read a connection string or an account URL.

        A key or a SAS in `text` wins over `credential`, which may be meant for the bus alone.
        """
        text = _unquote(text)
        if text.lower().startswith(("http://", "https://")):
            parts = _parts_of_url(text)
        else:
            parts = _parts_of_connection_string(text)
        queue_url, *others = urls = _endpoints(parts)
        account = parts.get("accountname", "").lower() or _account_in(queue_url)
        blobs, tables = (url.geturl() if url else None for url in others)
        where = account, queue_url.geturl(), blobs, tables
        if "accountkey" in parts:
            return cls(*where, key=_checked_key(parts["accountkey"]))
        if "sharedaccesssignature" in parts:
            return cls(*where, sas=_checked_sas(parts["sharedaccesssignature"]))
        if credential is None:
            raise _setting_error("has no AccountKey and no SAS, and no credential= was given")
        as_async(credential)  # Raises now, not at the first request, if it is no credential.
        if any(url.scheme != "https" for url in urls if url):
            raise _setting_error(
                "must use https, or the credential's tokens would travel in the clear"
            )
        return cls(*where, credential=credential)


def _setting_error(problem: str) -> ConfigurationError:
    """`problem` must not quote the setting, since any piece of a mistyped one may be the key."""
    return ConfigurationError(
        f"The storage setting (WAKEQ_STORAGE or storage=) {problem}. It should look like "
        "AccountName=<name>;AccountKey=<key> or https://<name>.queue.core.windows.net; the portal "
        "shows the connection string under the storage account's Access keys."
    )


def _unquote(text: str) -> str:
    return text.strip(" \t\r\n;'\"")


def _parts_of_url(text: str) -> dict[str, str]:
    address, _, sas = text.partition("?")
    url = _url(address, "URL")
    if ".servicebus." in url.netloc:
        raise _setting_error("is a Service Bus namespace, which belongs in WAKEQ_BUS")
    parts = {"queueendpoint": (_endpoint_for(url, "queue") or url).geturl()}
    return parts | {"sharedaccesssignature": sas} if sas else parts


def _parts_of_connection_string(text: str) -> dict[str, str]:
    # The SDKs' parsers cannot say which part is wrong, and let a misspelt name pass.
    parts: dict[str, str] = {}
    for position, part in enumerate(filter(str.strip, text.split(";")), 1):
        name, equals, value = part.partition("=")
        name = name.strip().lower()
        if name in ("endpoint", "sharedaccesskeyname", "sharedaccesskey"):
            raise _setting_error("is a Service Bus connection string, which belongs in WAKEQ_BUS")
        if not equals or name not in _PART_NAMES:
            raise _setting_error(f"has a misspelt or unknown name in part {position}")
        if name in parts:
            raise _setting_error(f"repeats an earlier name in part {position}")
        parts[name] = _unquote(value)
    if parts.get("usedevelopmentstorage", "").lower() == "true":
        host = _url(parts.get("developmentstorageproxyuri", "http://127.0.0.1"), "proxy URI")
        port = "" if host.port else f":{_EMULATOR_PORTS['queue']}"
        endpoint = f"{host.scheme}://{host.netloc}{port}/{EMULATOR_ACCOUNT}"
        return {"queueendpoint": endpoint, "accountkey": EMULATOR_KEY} | parts
    return parts


def _endpoints(parts: dict[str, str]) -> tuple[SplitResult, SplitResult | None, SplitResult | None]:
    """Those of queues, blobs and tables."""
    name = parts.get("accountname", "").lower()
    if name and not re.fullmatch(r"[a-z0-9]{3,24}", name):
        raise _setting_error("has an AccountName that is not 3 to 24 letters and digits")
    blobs = _url(parts["blobendpoint"], "BlobEndpoint") if "blobendpoint" in parts else None
    if "queueendpoint" in parts:
        queues = _url(parts["queueendpoint"], "QueueEndpoint")
    elif blobs and (derived := _endpoint_for(blobs, "queue")):
        queues = derived
    elif blobs and blobs.path:  # Only an emulator has a path, so do not assume the cloud.
        raise _setting_error("has a BlobEndpoint but no QueueEndpoint")
    elif name:
        scheme = parts.get("defaultendpointsprotocol", "https")
        suffix = parts.get("endpointsuffix", "core.windows.net").strip(".")
        queues = _url(f"{scheme}://{name}.queue.{suffix}", "protocol or EndpointSuffix")
    else:
        raise _setting_error("has no AccountName and no QueueEndpoint")
    tables = _url(parts["tableendpoint"], "TableEndpoint") if "tableendpoint" in parts else None
    return queues, blobs or _endpoint_for(queues, "blob"), tables or _endpoint_for(queues, "table")


def _url(text: str, what: str) -> SplitResult:
    try:
        url = urlsplit(text.rstrip("/"))
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s@?#;=&]", text):
        raise _setting_error(f"has a malformed {what}")
    url = url._replace(netloc=url.netloc.lower())
    if url.path.count("/") > (0 if _has_service_in_host(url) else 1):
        raise _setting_error(
            f"has a {what} with a path after the account; leave out the queue's name"
        )
    return url


def _has_service_in_host(url: SplitResult) -> bool:
    """True for Azure's form, `account.queue.suffix`; false for an emulator's, `host/account`."""
    return bool(_SERVICE_LABEL.search(url.netloc)) and url.path.lower() != f"/{EMULATOR_ACCOUNT}"


def _endpoint_for(url: SplitResult, service: str) -> SplitResult | None:
    """The same account's endpoint for `service`, or None if `url` does not reveal it."""
    netloc = _SERVICE_LABEL.sub(service, url.netloc, 1) if _has_service_in_host(url) else url.netloc
    if url.port in _EMULATOR_PORTS.values():
        return url._replace(netloc=f"{netloc.rpartition(':')[0]}:{_EMULATOR_PORTS[service]}")
    return url._replace(netloc=netloc) if _has_service_in_host(url) else None


def _account_in(url: SplitResult) -> str:
    host = url.hostname or ""
    return host.partition(".")[0] if _has_service_in_host(url) else url.path[1:].lower() or host


def _checked_key(key: str) -> str:
    try:
        if base64.b64decode(key, validate=True):
            return key
    except ValueError:
        pass
    raise _setting_error("has an AccountKey that is not base64; it may have been cut short")


def _checked_sas(sas: str) -> str:
    sas = sas.removeprefix("?")
    if "sig" not in parse_qs(sas) or re.search(r"[\s#]", sas):
        raise _setting_error(
            "has a SAS that is malformed or lacks its signature; it may be cut short"
        )
    return sas
