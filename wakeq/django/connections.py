"""Middleware that treats a handler's database connections as Django treats a request's."""

import threading
import weakref

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.db.backends.base.base import BaseDatabaseWrapper

from listener.delivery import Call

_this_thread = threading.local()


def close_old_connections(call: Call | None = None) -> "_Connections":
    """Close broken and expired connections around each call, of a `def` or an `async def`."""
    return _Connections()


class _Connections:
    def __enter__(self) -> None:
        db.close_old_connections()

    def __exit__(self, *exc_info: object) -> None:
        # Idle threads end, and what CONN_MAX_AGE keeps open would then wait for the collector.
        if not hasattr(_this_thread, "closer"):
            _this_thread.closer = _CloseWithThread()
        _this_thread.closer.connections.update(db.connections.all(initialized_only=True))
        db.close_old_connections()

    async def __aenter__(self) -> None:
        # As under ASGI, the call's queries get a thread of their own, which ends with the call.
        self._thread = ThreadSensitiveContext()
        await self._thread.__aenter__()  # type: ignore[no-untyped-call]

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await sync_to_async(db.connections.close_all)()
        finally:
            await self._thread.__aexit__(*exc_info)  # type: ignore[no-untyped-call]


class _CloseWithThread:
    """Kept in a thread's local storage, which Python frees on that thread as it ends."""

    def __init__(self) -> None:
        self.connections: set[BaseDatabaseWrapper] = set()
        weakref.finalize(self, _close, self.connections, threading.get_ident()).atexit = False


def _close(connections: set[BaseDatabaseWrapper], owner: int) -> None:
    # A forked child frees the other threads' storage too, and their sockets are the parent's.
    if threading.get_ident() == owner:
        for connection in connections:
            connection.close()
