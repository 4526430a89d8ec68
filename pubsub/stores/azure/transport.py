"""Carries the SDK clients' requests: with the account's credential, once, and in bounded time."""

import asyncio
import importlib
import io
import urllib.request
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import aiohttp
from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import AzureError, ClientAuthenticationError

from pubsub.stores.azure.account import Account
from triggers._runtime.credentials import as_async
from triggers._runtime.pool import ThreadPool
from triggers._runtime.text import describe
from triggers.errors import ConfigurationError, Unavailable

if TYPE_CHECKING:  # The public name of this class has no types.
    from azure.core.pipeline.transport._aiohttp import AioHttpTransport
else:
    from azure.core.pipeline.transport import AioHttpTransport

API_VERSION = "2024-08-04"
"""For queues and blobs. A new SDK's default can be a version that accounts do not have yet."""

_CONNECTIONS = 256
_KEEP_ALIVE = 60.0  # Seconds. A listener that wakes within this time needs no TLS handshake.
_LARGE_BODY = 2**20
_TOKEN_TIMEOUT = 30.0


async def import_sdk(name: str) -> Any:
    """An import takes 0.3 s. It runs on a thread so that leases are renewed meanwhile."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(ThreadPool(1, linger=0), importlib.import_module, name)


def request_options(timeout: float) -> dict[str, Any]:
    """Options for an SDK call: wait `timeout` seconds for the answer, and make no tracing span."""
    return {"answer_timeout": timeout, "tracing_options": {"enabled": False}}


class Transport(AioHttpTransport):
    """The HTTP connections to one endpoint. Each request needs the option `answer_timeout`."""

    def __init__(self, endpoint: str, read_timeout: float | None = None) -> None:
        super().__init__(
            connection_timeout=None, read_timeout=read_timeout, connection_data_block_size=2**18
        )
        url = urlsplit(endpoint)
        self._host = url.netloc
        # Read the proxy variables once. aiohttp would read them for each request, which is slow.
        bypass = urllib.request.proxy_bypass(url.netloc)
        proxy = None if bypass else urllib.request.getproxies().get(url.scheme)
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy

    async def open(self) -> None:
        if self.session is None:
            self.session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=_CONNECTIONS, keepalive_timeout=_KEEP_ALIVE),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                skip_auto_headers=("Accept-Encoding",),
                middlewares=(_send_once,),
            )

    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        timeout, body = options["answer_timeout"], request.data
        if large := isinstance(body, bytes) and len(body) > _LARGE_BODY:
            # aiohttp writes bytes all at once, which stalls the loop, but a stream piece by piece.
            request.data = io.BytesIO(body)
        try:
            async with asyncio.timeout(timeout):
                return await super().send(request, stream=stream, proxy=self._proxy)
        except TimeoutError:
            problem = f"did not answer within {timeout:.3g} seconds"
        except (AzureError, aiohttp.ClientError, OSError) as error:
            problem = f"did not answer ({_describe_safely(error)})"
        finally:
            if large:
                request.data = body  # The SDK sends it again if asked for another token.
        # Raised outside `except`, so that aiohttp's error is not chained: its URL may hold a SAS.
        raise Unavailable(f"Azure Storage at {self._host} {problem}")


async def _send_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """On these errors aiohttp would silently resend a request that may have taken effect."""
    try:
        return await handler(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from None


def _describe_safely(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", None) or error
    if isinstance(inner, aiohttp.ClientResponseError | aiohttp.InvalidURL):
        # Their text quotes the proxy's URL, which may hold a password.
        return f"{type(inner).__name__} {getattr(inner, 'status', '')}".strip()
    return f"{type(inner).__name__}: {inner}"


def sdk_credential(storage: Account) -> Any:
    if storage.key:
        return AzureNamedKeyCredential(storage.account, storage.key)
    if storage.sas:
        return AzureSasCredential(storage.sas)
    return _TokenCredential(as_async(storage.credential))


class _TokenCredential:
    """Turns a token credential's failures into wakeq's errors. It never closes the credential."""

    def __init__(self, credential: Any) -> None:
        self._credential = credential
        self._has_worked = False

    async def get_token(self, *scopes: str, **options: Any) -> Any:
        try:
            async with asyncio.timeout(_TOKEN_TIMEOUT):
                token = await self._credential.get_token(*scopes, **options)
        except Exception as error:
            problem = f"The credential gave no token for Azure Storage ({describe(error)})"
            # azure-identity raises the same error for a wrong secret and for an outage. If the
            # credential has worked before, assume an outage.
            if isinstance(error, ClientAuthenticationError) and not self._has_worked:
                raise ConfigurationError(
                    f"{problem}. Sign in, give this machine an identity, or pass credential=."
                ) from error
            raise Unavailable(problem) from error
        self._has_worked = True
        return token
