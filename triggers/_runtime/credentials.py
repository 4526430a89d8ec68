"""Lets async SDK clients use either kind of token credential."""

import asyncio
import functools
import inspect
from typing import Any, Self

from triggers._runtime.pool import ThreadPool
from triggers.errors import ConfigurationError


class _ThreadedCredential:
    """Calls a blocking credential on a thread. Closing the credential is left to its owner."""

    def __init__(self, credential: Any) -> None:
        self._credential = credential
        self._pool = ThreadPool(1)

    async def get_token(self, *scopes: str, **options: Any) -> Any:
        ask = functools.partial(self._credential.get_token, *scopes, **options)
        return await asyncio.get_running_loop().run_in_executor(self._pool, ask)

    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None: ...


def as_async(credential: Any) -> Any:
    if not hasattr(credential, "get_token"):
        raise ConfigurationError(
            f"credential= must be an Azure token credential, not {type(credential).__name__}"
        )
    if inspect.iscoroutinefunction(credential.get_token):
        return credential
    return _ThreadedCredential(credential)


def default_credential(setting: str) -> Any:
    """The identity of this machine or developer. Fetches no token until it is used."""
    try:
        from azure.identity import DefaultAzureCredential
    except ImportError:
        raise ConfigurationError(
            f"{setting} holds no key, so it needs a credential: pass credential=, or install "
            "wakeq's `identity` extra to use DefaultAzureCredential"
        ) from None
    return DefaultAzureCredential()
