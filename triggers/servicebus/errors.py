"""Turns the SDK's errors into wakeq's, each with its fix."""

import re
from http import HTTPStatus

from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.servicebus import exceptions

from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Throttled, Unavailable, WakeqError
from triggers.servicebus.sdk import TokenRefused
from triggers.servicebus.settings import TopicSettings

_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s]*@")


class LinkRefused(ConfigurationError):
    """A link was refused, perhaps only because the topic or the subscription does not exist."""


class EntityMissing(LinkRefused):
    """The topic or the subscription does not exist."""


class TooManySubscriptions(Unavailable):
    """The topic has no room for another subscription."""


def translate(error: Exception, settings: TopicSettings, *, has_worked: bool) -> WakeqError:
    """`has_worked` says that this credential has been accepted before."""
    cause = getattr(error, "inner_exception", None)
    for ours in (error, cause):
        if isinstance(ours, WakeqError):
            return ours
    where, detail = f"Service Bus at {settings.host}", _PASSWORD_IN_URL.sub("", describe(error))
    if any(isinstance(e, ClientAuthenticationError) and not e.response for e in (error, cause)):
        # Credentials report an outage of the token service in the same way as a bad secret.
        kind = Unavailable if has_worked else ConfigurationError
        return kind(f"The credential gave no token for {where}; check its sign-in. ({detail})")
    status = error.status_code if isinstance(error, HttpResponseError) else None
    token_status = error.status if isinstance(error, TokenRefused) else None
    is_busy = (status or token_status) in (429, 503)
    if is_busy or isinstance(error, exceptions.ServiceBusServerBusyError):
        return Throttled(f"{where} is busy. ({detail})")
    if status == HTTPStatus.FORBIDDEN and re.search(r"(?i)quota|maximum number", detail):
        return TooManySubscriptions(
            f"{where} has reached a quota, most likely 2,000 subscriptions on the topic "
            f"{settings.topic!r}. Listeners remove those of dead processes. Delete any others that "
            f"nobody reads, or give some applications their own WAKEQ_TOPIC. ({detail})"
        )
    if isinstance(error, exceptions.ServiceBusQuotaExceededError) and "entity size" in detail:
        return Unavailable(
            f"{where} takes no triggers, as the topic {settings.topic!r} is full. A subscription "
            f"that nobody reads fills it: find it with `wakeq doctor`, and delete it. ({detail})"
        )
    if status and (fix := _management_fix(status, detail.lower(), settings)):
        return ConfigurationError(f"{where} {fix} ({detail})")
    is_missing = token_status == HTTPStatus.NOT_FOUND
    if is_missing or isinstance(error, exceptions.MessagingEntityNotFoundError):
        return EntityMissing(f"{where} {_missing_fix(settings)} ({detail})")
    if isinstance(error, exceptions.MessagingEntityDisabledError):
        return LinkRefused(
            f"{where} has {_entity(settings)} disabled. Set its status to Active. ({detail})"
        )
    if token_status in (401, 403) or isinstance(error, exceptions.ServiceBusAuthorizationError):
        return LinkRefused(f"{where} {_access_fix(settings)} ({detail})")
    if isinstance(error, TimeoutError):
        return Unavailable(f"{where} did not answer in time")
    return Unavailable(f"{where} failed: {detail}")


def _management_fix(status: int, detail: str, settings: TopicSettings) -> str | None:
    if status not in (400, 401, 403):
        return None
    if "basic" in detail and "tier" in detail:
        return "is on the Basic tier, which has no topics. Move it to Standard or Premium."
    if status == 400:
        return f"refused to set up the topic {settings.topic!r}. Check the topic's name."
    if settings.connection_string:
        check = f"Check {_secret(settings)}, and give its policy the Manage right"
    else:
        check = "Give the identity the role Azure Service Bus Data Owner"
    return (
        f"refused to let wakeq manage the topic {settings.topic!r}. {check}; or make the topic and "
        "a subscription beforehand, and pass create=False and subscription=."
    )


def _missing_fix(settings: TopicSettings) -> str:
    if settings.create:
        return "has lost the topic or the subscription, which will be made again."
    return (
        f"lacks {_entity(settings)}. Create it (topics need the Standard tier or above), or let "
        "wakeq do so by leaving out create=False."
    )


def _access_fix(settings: TopicSettings) -> str:
    if settings.connection_string:
        check = f"{_secret(settings)}, that its policy has the Send and Listen rights"
    else:
        check = "that the identity has the roles Azure Service Bus Data Sender and Receiver"
    return f"refused access. Check {check}, and that {_entity(settings)} is not missing."


def _secret(settings: TopicSettings) -> str:
    if settings.connection_string_part("SharedAccessSignature"):
        return "that the signature in WAKEQ_BUS covers the topic and has not expired"
    return "the key in WAKEQ_BUS"


def _entity(settings: TopicSettings) -> str:
    subscription = f" or its subscription {settings.subscription!r}"
    return f"the topic {settings.topic!r}{subscription if settings.subscription else ''}"
