"""Turns the SDK's errors into wakeq's, each with its fix."""

from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.servicebus import exceptions as sdk
from azure.servicebus._pyamqp.error import TokenAuthFailure

from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Throttled, Unavailable, WakeqError
from triggers.servicebus.address import ServiceBusAddress


class Refused(ConfigurationError):
    """A link was refused, perhaps only for want of an entity that can be created.

    A refused token counts too, since a token is presented for one entity.
    """


class Missing(Refused):
    """The topic or the subscription does not exist."""


def translate(error: Exception, address: ServiceBusAddress, *, has_worked: bool) -> WakeqError:
    """`has_worked` says that this credential has been accepted before."""
    if isinstance(error, WakeqError):
        return error
    where, said = f"Service Bus at {address.host}", describe(error)
    cause = getattr(error, "inner_exception", None)
    if any(isinstance(e, ClientAuthenticationError) and not e.response for e in (error, cause)):
        # Credentials report an outage of the token service in the same way as a bad secret.
        kind = Unavailable if has_worked else ConfigurationError
        return kind(f"The credential gave no token for {where}; check its sign-in. ({said})")
    status = error.status_code if isinstance(error, HttpResponseError) else None
    if isinstance(error, sdk.ServiceBusServerBusyError) or status in (429, 503):
        return Throttled(f"{where} is busy. ({said})")
    if status and (fix := _management_fix(status, said.lower(), address)):
        return ConfigurationError(f"{where} {fix} ({said})")
    if fix := _link_fix(error, cause, address):
        missing = isinstance(error, sdk.MessagingEntityNotFoundError)
        return (Missing if missing else Refused)(f"{where} {fix} ({said})")
    if isinstance(error, TimeoutError):
        return Unavailable(f"{where} did not answer in time")
    return Unavailable(f"{where} failed: {said}")


def _management_fix(status: int, said: str, address: ServiceBusAddress) -> str | None:
    if status not in (400, 401, 403) or "quota" in said:
        return None
    if "basic" in said and "tier" in said:
        return "is on the Basic tier, which has no topics. Move it to Standard or Premium."
    if status == 400:
        return f"refused to set up the topic {address.topic!r}. Check the topic's name."
    if address.connection_string:
        check = "Check the key in WAKEQ_BUS, and give its policy the Manage right"
    else:
        check = "Give the identity the role Azure Service Bus Data Owner"
    return (
        f"refused to let wakeq manage the topic {address.topic!r}. {check}; or make the topic and "
        "a subscription beforehand, and pass create=False and subscription=."
    )


def _link_fix(error: Exception, cause: object, address: ServiceBusAddress) -> str | None:
    entity = f"the topic {address.topic!r}"
    if address.subscription:
        entity += f" or its subscription {address.subscription!r}"
    if isinstance(error, sdk.MessagingEntityNotFoundError):
        if address.create:
            return "has lost the topic or the subscription, which will be made again."
        return (
            f"lacks {entity}. Create it (topics need the Standard tier or above), or let wakeq "
            "do so by leaving out create=False."
        )
    if isinstance(error, sdk.MessagingEntityDisabledError):
        return f"has {entity} disabled. Set its status to Active."
    if isinstance(error, sdk.ServiceBusAuthorizationError) or _is_refusal(cause):
        if address.connection_string:
            check = "the key in WAKEQ_BUS, that its policy has the Send and Listen rights"
        else:
            check = "that the identity has the roles Azure Service Bus Data Sender and Receiver"
        return f"refused access. Check {check}, and that {entity} is not missing."
    return None


def _is_refusal(cause: object) -> bool:
    """The SDK also reports a token that expired, or that a failing service could not check."""
    return isinstance(cause, TokenAuthFailure) and cause.status_code in (None, 401, 403, 404)
