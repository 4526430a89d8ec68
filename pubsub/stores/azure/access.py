"""Gives an SDK client the account's key, SAS or token credential."""

import asyncio
from typing import Any

from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import ClientAuthenticationError

from pubsub.stores.azure.account import AzureStorage
from triggers._runtime.credentials import as_async
from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Unavailable

_TOKEN_TIMEOUT = 30.0


def sdk_credential(storage: AzureStorage) -> Any:
    if storage.key:
        return AzureNamedKeyCredential(storage.account, storage.key)
    if storage.sas:
        return AzureSasCredential(storage.sas)
    return _Tokens(as_async(storage.credential))


class _Tokens:
    """A token credential whose failures are our errors. It stays its owner's to close."""

    def __init__(self, credential: Any) -> None:
        self._credential = credential
        self._has_worked = False

    async def get_token(self, *scopes: str, **options: Any) -> Any:
        try:
            async with asyncio.timeout(_TOKEN_TIMEOUT):
                token = await self._credential.get_token(*scopes, **options)
        except Exception as error:
            problem = f"The credential gave no token for Azure Storage ({describe(error)})"
            # azure-identity reports an outage of the token service as it does a wrong secret.
            if isinstance(error, ClientAuthenticationError) and not self._has_worked:
                raise ConfigurationError(
                    f"{problem}. Sign in, give this machine an identity, or pass credential=."
                ) from error
            raise Unavailable(problem) from error
        self._has_worked = True
        return token
