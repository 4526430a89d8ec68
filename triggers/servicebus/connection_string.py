"""Checks a Service Bus connection string, and rewrites it in the one form the SDK always reads."""

import re

from triggers.errors import ConfigurationError

_KNOWN = (
    "Endpoint",
    "SharedAccessKeyName",
    "SharedAccessKey",
    "SharedAccessSignature",
    "UseDevelopmentEmulator",
)
_STORAGE_ONLY = {"accountname", "accountkey", "queueendpoint", "usedevelopmentstorage"}
_ENDPOINT = re.compile(r"(?i)(?:(?:sb|amqps|https)://)?([\w.-]+(?::\d{1,5})?)/?")
_FIX = "Copy it from the namespace's Shared access policies page in the Azure portal."


def read_connection_string(text: str, topic: str) -> tuple[str, str]:
    """The host, and the string tidied up. No error quotes the text, which holds a key."""
    parts = _split(text)
    if _STORAGE_ONLY & parts.keys():
        raise ConfigurationError(
            "The bus was given a Storage connection string, which belongs in WAKEQ_STORAGE. The "
            f"bus needs one for Service Bus, which starts with Endpoint=sb://. {_FIX}"
        )
    if "endpoint" not in parts:
        raise _refusal("has no Endpoint")
    if not (endpoint := _ENDPOINT.fullmatch(parts["endpoint"])):
        raise _refusal("has an Endpoint that is not like sb://name.servicebus.windows.net/")
    for name in ("SharedAccessKeyName", "SharedAccessKey"):
        if "sharedaccesssignature" not in parts and name.lower() not in parts:
            raise _refusal(f"has no {name}")
        if "sharedaccesssignature" in parts and name.lower() in parts:
            raise _refusal(f"has both a {name} and a SharedAccessSignature")
    entity = parts.get("entitypath", topic)
    if entity.lower() != topic.lower():
        raise ConfigurationError(
            f"The Service Bus connection string is only for the entity {entity[:80]!r} (its "
            f"EntityPath), but the topic is {topic!r}. Set WAKEQ_TOPIC (or topic=) to that name, "
            "or use a connection string of the whole namespace."
        )
    host = endpoint[1].lower()
    parts["endpoint"] = f"sb://{host}/"
    return host, ";".join(f"{key}={parts[key.lower()]}" for key in _KNOWN if key.lower() in parts)


def _split(text: str) -> dict[str, str]:
    parts = {}
    for part in filter(str.strip, text.split(";")):
        name, equals, value = part.partition("=")
        if not equals:
            raise _refusal("has a part that is not Name=value")
        if value.strip():
            parts[name.strip().lower()] = value.strip()
    return parts


def _refusal(problem: str) -> ConfigurationError:
    return ConfigurationError(f"The Service Bus connection string {problem}. {_FIX}")
