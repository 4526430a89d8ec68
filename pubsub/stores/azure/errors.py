"""Turns Azure Storage's error responses into wakeq's errors."""

import re
from typing import Any
from urllib.parse import urlsplit

from pubsub.errors import BlobNotFound, LeaseLost, QueueNotFound, StillClearing, TableNotFound
from pubsub.stores.azure.account import Account
from pubsub.stores.base import WITHOUT_RECORDS
from triggers._runtime.text import printable
from triggers.errors import ConfigurationError, Throttled, Unavailable, WakeqError

_CODE_IN_BODY = re.compile(r'(?:"code": ?"|<Code>)(\w+)')
_ROW_MISMATCHES = (
    "ResourceNotFound",
    "EntityNotFound",
    "EntityAlreadyExists",
    "UpdateConditionNotSatisfied",
    "ConditionNotMet",
)


class ContainerNotFound(ConfigurationError):
    """The container for large items does not exist."""


class AlreadyExists(WakeqError):
    """The queue, container or table to be created exists."""


class RowMismatch(WakeqError):
    """A row is missing, exists or has another version, against what the request needed."""

    index = 0
    """Which of a transaction's writes it was."""


def error_for(response: Any, storage: Account, service: str, name: str) -> Exception:
    """The error to raise for a failed response.

    `service` is "Queue", "Blob" or "Table", and `name` is the one that was asked for.
    """
    status, code = response.status_code, response.headers.get("x-ms-error-code", "")
    if service == "Table" and (found := _CODE_IN_BODY.search(response.text())):
        code = found[1]  # The parts of a transaction's answer have no such header.
    subject = f"{service} {name!r} of account {storage.account!r}"
    answer = printable(f"{status} {code[:80]}".strip())
    if code == "QueueNotFound":
        return QueueNotFound(f"{subject} does not exist")
    if code == "BlobNotFound":
        return BlobNotFound(f"{subject} does not exist")
    if code == "ContainerNotFound":
        return ContainerNotFound(
            f"{subject} has no container, and create=False forbids making one. "
            "Run `wakeq provision`."
        )
    if code == "TableNotFound":
        return TableNotFound(f"{subject} does not exist. Run `wakeq provision`. {WITHOUT_RECORDS}")
    if service == "Table" and code in _ROW_MISMATCHES:
        return RowMismatch(f"A row is not as expected ({answer})")
    if code in ("QueueAlreadyExists", "ContainerAlreadyExists", "TableAlreadyExists"):
        return AlreadyExists(f"{subject} exists")
    if code in ("MessageNotFound", "PopReceiptMismatch"):
        return LeaseLost(f"A message of queue {name!r} is gone, or leased by someone else")
    if code == "OperationTimedOut" and _is_clear(response.request):
        return StillClearing(f"{subject} is large, and has been cleared only in part so far")
    if status in (429, 503):
        return Throttled(f"{subject} is busy ({answer})")
    if status >= 500 or status == 408 or code.endswith("BeingDeleted"):
        return Unavailable(f"{subject} is temporarily unavailable ({answer})")
    if code in ("RequestBodyTooLarge", "MessageTooLarge", "EntityTooLarge", "InvalidXmlDocument"):
        return ValueError(f"{subject} cannot hold this content ({answer})")
    advice = _advice(status, code, storage, service)
    other_fix = f" {WITHOUT_RECORDS}" if service == "Table" else ""
    return ConfigurationError(f"{subject} refused a request ({answer}). {advice}{other_fix}")


def _is_clear(request: Any) -> bool:
    # A queue may itself be named "messages", but then no queue's name comes before that.
    path = urlsplit(request.url).path
    return bool(request.method == "DELETE" and path.endswith("/messages") and path.count("/") > 1)


def _advice(status: int, code: str, storage: Account, service: str) -> str:
    if code == "AccountIsDisabled":
        return "Enable the account or its subscription."
    if code == "KeyBasedAuthenticationNotPermitted":
        return "The account forbids keys: set WAKEQ_STORAGE to its URL, and use a credential."
    if code == "AccountRequiresHttps":
        return "Use https in WAKEQ_STORAGE."
    if code == "InvalidHeaderValue":
        return "If this is Azurite, upgrade it."
    if status not in (401, 403):
        return f"Check that WAKEQ_STORAGE names the account's {service.lower()} endpoint."
    if storage.key:
        fix = "Check AccountName and AccountKey, which may have been rotated, and the clock"
    elif storage.sas:
        fix = (
            "The SAS has expired, is mistyped or allows too little. Issue an account SAS for the "
            "Queue, Blob and Table services, containers and objects, with the permissions rwdlacup"
        )
    else:
        fix = (
            f"Give this identity the role Storage {service} Data Contributor on the account, in "
            "the account's tenant; a new role can take ten minutes to work"
        )
    firewall = "; also check the account's firewall" if code == "AuthorizationFailure" else ""
    return f"{fix}{firewall}."
