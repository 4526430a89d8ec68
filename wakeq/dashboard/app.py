"""The ASGI app: its routes, how an open page stays live, and when it connects.

An open page asks for itself again, and names the version that it has. The answer is held back until
the page would look different. A mounted app is told of neither start-up nor shutdown, so it
connects at its first request, and disconnects once no page has been open for a while.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from listener.app import Listener
from pubsub.settings import read_settings
from triggers._runtime.clock import monotonic
from triggers._runtime.tasks import Tasks
from triggers.errors import WakeqError
from wakeq.dashboard import actions, pages
from wakeq.dashboard.access import AccessControl, Allow
from wakeq.dashboard.render import render
from wakeq.dashboard.state import State

Page = Callable[[Request, State], Response]
Action = Callable[[Request, State], Awaitable[Response]]

_QUEUE = "/queues/{queue}"
_DEAD = f"{_QUEUE}/dead"
_GROUP, _LETTER = f"{_DEAD}/reasons/{{group}}", f"{_DEAD}/letters/{{letter}}"
_PAGES: dict[str, Page] = {
    "/": pages.overview,
    "/dead": pages.all_dead_letters,
    "/jobs": pages.find_job,
    _QUEUE: pages.queue,
    f"{_QUEUE}/jobs": pages.job,
    _DEAD: pages.dead_letters,
    _GROUP: pages.group,
    _LETTER: pages.letter,
}
_ACTIONS: dict[str, Action] = {
    f"{_QUEUE}/pause": actions.pause,
    f"{_QUEUE}/resume": actions.resume,
    f"{_DEAD}/list": actions.list_dead_letters,
    **{f"{letters}/redrive": actions.redrive for letters in (_DEAD, _GROUP, _LETTER)},
}
_ACTIONS_WITH_FORMS: dict[str, Action] = {
    f"{_QUEUE}/purge": actions.purge,
    f"{_QUEUE}/jobs/cancel": actions.cancel_job,
    f"{_LETTER}/edit": actions.edit,
    **{f"{letters}/delete": actions.delete for letters in (_DEAD, _GROUP, _LETTER)},
}

_VERSION = "Wakeq-Version"
# All in seconds.
_FIRST_DRAW = 0.3  # After this, a page is sent with what is still loading marked as such.
_FRAME = 0.2
_LONGEST_HOLD = 10  # A server that is shutting down waits for held answers.
_LINGER = 300


class Dashboard:
    """Web pages for the queues of `app`, as an ASGI app. It runs none of the app's handlers.

    `allow` takes each Starlette `Request`, and returns "read", "write" or None. It may be async.
    Without it, everyone is refused. `subscription` names an existing Service Bus subscription for
    the dashboard alone; without it, the dashboard makes a temporary one.
    """

    def __init__(
        self, app: Listener, *, allow: Allow | None = None, subscription: str | None = None
    ) -> None:
        if not isinstance(app, Listener):
            raise TypeError(f"the first argument must be a Listener, not {type(app).__name__}")
        if allow is not None and not callable(allow):
            raise TypeError(
                'allow must be a function from a request to "read", "write" or None, '
                f"not a {type(allow).__name__}"
            )
        self._app, self._subscription = app, subscription
        self._state: State | None = None
        self._used_at, self._closed = 0.0, False
        self._tasks = Tasks()
        routes = [
            *(self._page_route(path, page) for path, page in _PAGES.items()),
            *(self._action_route(path, each, "POST") for path, each in _ACTIONS.items()),
            *(
                self._action_route(path, each, "GET", "POST")
                for path, each in _ACTIONS_WITH_FORMS.items()
            ),
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
        ]
        handlers = {HTTPException: _error_page, WakeqError: _error_page}
        self._asgi = AccessControl(Starlette(routes=routes, exception_handlers=handlers), allow)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._asgi(scope, receive, send)

    async def close(self) -> None:
        """Stop what is under way, and disconnect from storage and the bus."""
        self._closed = True
        await self._tasks.cancel()
        await self._disconnect()

    def _page_route(self, path: str, page: Page) -> Route:
        async def respond(request: Request) -> Response:
            seen = request.headers.get(_VERSION)
            if seen is None:
                return await self._load(request, page)
            return await self._next_version(request, page, seen)

        return Route(path, respond)

    def _action_route(self, path: str, action: Action, *methods: str) -> Route:
        async def respond(request: Request) -> Response:
            return await action(request, await self._connect(request))

        return Route(path, respond, methods=methods)

    async def _load(self, request: Request, page: Page) -> Response:
        if self._state and self._state.failure and not self._state.operating:
            await self._disconnect()  # Its cause may have been mended.
        state = await self._connect(request)
        if "queue" in request.path_params:
            pages.named_queue(request, state).reload()
        else:
            state.reload()
        page(request, state)  # This starts the page's readings.
        await state.until(lambda: not state.loading, _FIRST_DRAW)
        return page(request, state)

    async def _next_version(self, request: Request, page: Page, seen: str) -> Response:
        state, deadline = await self._connect(request), monotonic() + _LONGEST_HOLD
        while state is self._state:
            response = page(request, state)
            version = response.headers[_VERSION] = hashlib.sha256(response.body).hexdigest()
            if version != seen:
                return response
            if not await state.changed.wait(deadline - monotonic()):
                break
            await asyncio.sleep(_FRAME)
            if monotonic() >= deadline or await request.is_disconnected():
                break
        return Response(status_code=204)

    async def _connect(self, request: Request) -> State:
        if self._closed:
            raise HTTPException(503, "The dashboard has stopped.")
        self._used_at = monotonic()
        if self._state is None:
            description = self._app.describe()
            options = description.arguments.copy()
            if not self._subscription:  # A temporary one, so as not to take the app's triggers.
                options["create"] = True
            settings = read_settings(subscription=self._subscription, **options)
            self._state = State(description, settings)
            self._tasks.spawn(self._disconnect_when_unused(self._state))
        state = request.scope["wakeq.state"] = self._state
        if (name := request.path_params.get("queue")) and name not in state.queues:
            # It may be a subscriber that only storage knows.
            await state.until(lambda: not state.topics.fetching, _LONGEST_HOLD)
        return state

    async def _disconnect_when_unused(self, state: State) -> None:
        try:
            while state is self._state:
                unused = 0 if state.operating else monotonic() - self._used_at
                if unused >= _LINGER:
                    break
                await asyncio.sleep(_LINGER - unused)
        finally:  # An event loop that is ending cancels this task.
            if state is self._state:
                await self._disconnect()

    async def _disconnect(self) -> None:
        state, self._state = self._state, None
        if state:
            state.changed.notify()
            await state.close()


async def _error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, text = error.status_code, error.detail
    else:
        status, text = 503, str(error)
    return render(request, "error", status, text=text, code=status)
