"""The kinds of failure that every layer shares."""

import re

_SECRET = re.compile(
    r"(?i)\b(AccountKey|SharedAccessKey|SharedAccessSignature|sig)(=|%3D)[^;&\s'\"]+"
)


def hide_secrets(text: str) -> str:
    return _SECRET.sub(r"\1=***", text)


class WakeqError(Exception):
    """The base of every error that wakeq raises. Its text never holds a key or a SAS."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


class ConfigurationError(WakeqError):
    """A setting, key, role or tier is wrong. Trying again will not help; the text names the fix."""


class Unavailable(WakeqError):
    """Storage or the bus did not answer, or failed for now. The request may have taken effect."""


class Throttled(Unavailable):
    """Storage or the bus refused the request because it is busy."""
