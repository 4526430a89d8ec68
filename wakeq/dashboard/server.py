"""Serves a dashboard on 127.0.0.1, under a path that is a random token.

A cookie would not do: browsers send one to every port of a host, so any other local server that
the user opened would receive the token.
"""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Iterator

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from listener.app import Listener
from triggers._runtime.lifecycle import Lifecycle
from triggers.errors import ConfigurationError
from wakeq.dashboard.access import Access
from wakeq.dashboard.app import Dashboard


class LocalServer:
    def __init__(
        self,
        app: Listener,
        port: int = 0,
        *,
        read_only: bool = False,
        subscription: str | None = None,
    ) -> None:
        async def allow(request: object) -> Access:
            return "read" if read_only else "write"

        self.dashboard = Dashboard(app, allow=allow, subscription=subscription)
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise ConfigurationError(
                f"Port {port} cannot be used ({error.strerror}). Choose another, or leave out "
                "--port to take a free one"
            ) from None
        self._token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/{self._token}/"
        self._lifecycle = Lifecycle()

    def stop(self) -> None:
        self._lifecycle.stop()

    async def serve(self) -> None:
        # Another site can point its own name at 127.0.0.1, and the Host header then shows that.
        app = TrustedHostMiddleware(self._require_token, ["127.0.0.1", "localhost"])
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            access_log=False,  # It would hold the token.
            log_config=None,
            log_level="warning",
            timeout_graceful_shutdown=5,
        )
        server = _Server(config)
        serving = asyncio.create_task(server.serve([self._socket]))
        serving.add_done_callback(lambda _: self.stop())
        try:
            await self._lifecycle.wait()
        finally:
            server.should_exit = True
            await self.dashboard.close()
            await serving

    async def _require_token(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = scope["path"].removeprefix("/").partition("/")[0]
        if secrets.compare_digest(given.encode(errors="replace"), self._token.encode()):
            await self.dashboard({**scope, "root_path": f"/{given}"}, receive, send)
        else:
            text = "Open the whole address that `wakeq ui` printed. It changes at each start."
            await PlainTextResponse(text, 403)(scope, receive, send)


class _Server(uvicorn.Server):
    """Leaves signals to the caller, who must first end the requests that wait for a change."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
