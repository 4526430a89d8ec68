"""Web pages to see queues and repair them: `wakeq ui`, or an ASGI app to mount."""

try:
    import jinja2  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise ImportError("The dashboard needs the extra wakeq[dashboard]: install it") from error

from wakeq.dashboard.access import Access
from wakeq.dashboard.app import Dashboard

__all__ = ["Access", "Dashboard"]
