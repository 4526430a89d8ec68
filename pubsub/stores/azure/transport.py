"""The HTTP connections under the SDK's clients: one attempt a request, in bounded time."""

import asyncio
import io
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from azure.core.exceptions import AzureError
from azure.core.pipeline.transport._aiohttp import AioHttpTransport  # The public name is untyped.

from triggers.errors import Unavailable

_CONNECTIONS = 256
_KEEP_ALIVE = 60.0  # Spares a listener that wakes the TLS handshake.
_LARGE_BODY = 2**20


def request_options(patience: float) -> dict[str, Any]:
    """For an SDK call: wait this many seconds for its answer, and make no span of it."""
    return {"patience": patience, "tracing_options": {"enabled": False}}


class Transport(AioHttpTransport):
    """Each request must bring `request_options`."""

    def __init__(self, endpoint: str, read_timeout: float | None = None) -> None:
        super().__init__(
            connection_timeout=None, read_timeout=read_timeout, connection_data_block_size=2**18
        )
        url = urlsplit(endpoint)
        self._host = url.netloc
        # Read once: left to itself, aiohttp rescans the environment for each request.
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
            )
            self.session._retry_connection = False  # Or it resends a lease or an update, unseen.

    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        patience = options["patience"]
        try:
            async with asyncio.timeout(patience):
                return await super().send(request, stream=stream, proxy=self._proxy)
        except TimeoutError:
            problem = f"did not answer within {patience:.3g} seconds"
        except (AzureError, aiohttp.ClientError, OSError) as error:
            problem = f"did not answer ({_cause(error)})"
        # Raised out here, with no context: aiohttp's errors hold the URL, and so any SAS.
        raise Unavailable(f"Azure Storage at {self._host} {problem}")

    def _get_request_data(self, request: Any) -> Any:
        body = request.data
        # aiohttp writes a stream piece by piece, but bytes at once, which stalls the event loop.
        return io.BytesIO(body) if isinstance(body, bytes) and len(body) > _LARGE_BODY else body


def _cause(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", None) or error
    if isinstance(inner, aiohttp.ClientResponseError | aiohttp.InvalidURL):
        # Their text quotes the proxy's URL, which may hold a password.
        return f"{type(inner).__name__} {getattr(inner, 'status', '')}".strip()
    return f"{type(inner).__name__}: {inner}"
