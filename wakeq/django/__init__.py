"""A backend for `django.tasks`: `TASKS = {"default": {"BACKEND": "wakeq.django.Backend"}}`.

`backend` enqueues tasks as jobs, in the form that `messages` gives them, and `results` reads them
back. `transactions` sends whatever is published inside `atomic` through the outbox. `project` keeps
the listener, with the middleware of `connections`, and `handlers` makes it run the tasks that are
`declared`. `worker:app` is that listener, for the command line.
"""

from wakeq._import_names import check_import_names

check_import_names()

from wakeq.django.backend import Backend  # noqa: E402
from wakeq.django.connections import close_old_connections  # noqa: E402
from wakeq.django.handlers import get_worker  # noqa: E402
from wakeq.django.messages import queue_for  # noqa: E402
from wakeq.django.project import get_listener  # noqa: E402
from wakeq.django.transactions import publish, publish_many  # noqa: E402

__all__ = [
    "Backend",
    "close_old_connections",
    "get_listener",
    "get_worker",
    "publish",
    "publish_many",
    "queue_for",
]
