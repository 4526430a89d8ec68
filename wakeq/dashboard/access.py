"""Decides who may read and who may change, and sets the headers that confine a page."""

from collections.abc import Awaitable, Callable
from typing import Literal

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triggers._runtime.user_code import UserCode

Access = Literal["read", "write"] | None
Allow = Callable[[Request], Access | Awaitable[Access]]

READ_ONLY = "You may read this dashboard, but change nothing."

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AccessControl:
    """Passes on only what `allow` grants. Every method but GET and HEAD counts as a change."""

    def __init__(self, app: ASGIApp, allow: Allow | None) -> None:
        self._app, self._allow = app, allow

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        request = Request(scope)
        access = await self._access(request)
        reason = self._refusal(request, access)
        app = PlainTextResponse(reason, 403) if reason else self._app
        await app({**scope, "wakeq.may_write": access == "write"}, receive, send_with_headers)

    async def _access(self, request: Request) -> Access:
        if self._allow is None:
            return None
        # A new UserCode copies this request's context, where a framework may keep its user.
        access: Access = await UserCode("wakeq-allow").call(self._allow, request)
        if access not in ("read", "write", None, False):
            raise TypeError(
                f'allow= returned a {type(access).__name__} that is not "read", "write" or None'
            )
        return access

    def _refusal(self, request: Request, access: Access) -> str | None:
        if self._allow is None:
            return (
                "This dashboard refuses everyone. Pass Dashboard(app, allow=...) a function "
                'that takes the request and returns "read", "write" or None.'
            )
        if not access:
            return "You may not see this dashboard."
        if request.method in ("GET", "HEAD"):
            return None
        if access != "write":
            return READ_ONLY
        if not _is_same_origin(request):
            return "A change must come from one of the dashboard's own pages."
        return None


def _is_same_origin(request: Request) -> bool:
    # Browsers send Sec-Fetch-Site only over HTTPS and to this machine, but Origin with every POST.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    host = request.headers.get("Host")
    return request.headers.get("Origin") in (f"http://{host}", f"https://{host}")
