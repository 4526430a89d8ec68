"""The ASGI app."""

from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send

from listener.app import Listener
from wakeq.dashboard.access import AccessControl, Allow


class Dashboard:
    def __init__(self, app: Listener, *, allow: Allow | None = None) -> None:
        self._asgi = AccessControl(Starlette(), allow)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._asgi(scope, receive, send)

    async def close(self) -> None:
        """Disconnect from storage and the bus."""
