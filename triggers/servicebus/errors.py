"""Turns the SDK's errors into wakeq's, each with its fix."""

from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.servicebus import exceptions

from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Throttled, Unavailable, WakeqError
from triggers.servicebus.sdk import is_token_refusal
from triggers.servicebus.settings import TopicSettings


class LinkRefused(ConfigurationError):
    """A link was refused, perhaps only because the topic or the subscription does not exist.

    A refused token counts too: a token is checked against one entity, which may be missing.
    """


class EntityMissing(LinkRefused):
    """The topic or the subscription does not exist."""


def translate(error: Exception, settings: TopicSettings, *, has_worked: bool) -> WakeqError:
    """`has_worked` says that this credential has been accepted before."""
    if isinstance(error, WakeqError):
        return error
    where, detail = f"Service Bus at {settings.host}", describe(error)
    cause = getattr(error, "inner_exception", None)
    if any(isinstance(e, ClientAuthenticationError) and not e.response for e in (error, cause)):
        # Credentials report an outage of the token service in the same way as a bad secret.
        kind = Unavailable if has_worked else ConfigurationError
        return kind(f"The credential gave no token for {where}; check its sign-in. ({detail})")
    status = error.status_code if isinstance(error, HttpResponseError) else None
    if isinstance(error, exceptions.ServiceBusServerBusyError) or status in (429, 503):
        return Throttled(f"{where} is busy. ({detail})")
    if status and (fix := _management_fix(status, detail.lower(), settings)):
        return ConfigurationError(f"{where} {fix} ({detail})")
    if fix := _link_fix(error, cause, settings):
        missing = isinstance(error, exceptions.MessagingEntityNotFoundError)
        return (EntityMissing if missing else LinkRefused)(f"{where} {fix} ({detail})")
    if isinstance(error, TimeoutError):
        return Unavailable(f"{where} did not answer in time")
    return Unavailable(f"{where} failed: {detail}")


def _management_fix(status: int, detail: str, settings: TopicSettings) -> str | None:
    if status not in (400, 401, 403) or "quota" in detail:
        return None
    if "basic" in detail and "tier" in detail:
        return "is on the Basic tier, which has no topics. Move it to Standard or Premium."
    if status == 400:
        return f"refused to set up the topic {settings.topic!r}. Check the topic's name."
    if settings.connection_string:
        check = "Check the key in WAKEQ_BUS, and give its policy the Manage right"
    else:
        check = "Give the identity the role Azure Service Bus Data Owner"
    return (
        f"refused to let wakeq manage the topic {settings.topic!r}. {check}; or make the topic and "
        "a subscription beforehand, and pass create=False and subscription=."
    )


def _link_fix(error: Exception, cause: object, settings: TopicSettings) -> str | None:
    entity = f"the topic {settings.topic!r}"
    if settings.subscription:
        entity += f" or its subscription {settings.subscription!r}"
    if isinstance(error, exceptions.MessagingEntityNotFoundError):
        if settings.create:
            return "has lost the topic or the subscription, which will be made again."
        return (
            f"lacks {entity}. Create it (topics need the Standard tier or above), or let wakeq "
            "do so by leaving out create=False."
        )
    if isinstance(error, exceptions.MessagingEntityDisabledError):
        return f"has {entity} disabled. Set its status to Active."
    if isinstance(error, exceptions.ServiceBusAuthorizationError) or is_token_refusal(cause):
        if settings.connection_string:
            check = "the key in WAKEQ_BUS, that its policy has the Send and Listen rights"
        else:
            check = "that the identity has the roles Azure Service Bus Data Sender and Receiver"
        return f"refused access. Check {check}, and that {entity} is not missing."
    return None
