"""A Celery broker: `broker_transport = "wakeq.celery:Transport"`.

`transport` is what Celery calls. Tasks are items in the queues that `names` chooses, and `leasing`
holds them for the worker. Remote control, events and replies go through `bus_queues`.
"""

from wakeq._import_names import check_import_names

check_import_names()

from wakeq.celery.names import queue_for  # noqa: E402
from wakeq.celery.transport import Transport  # noqa: E402

__all__ = ["Transport", "queue_for"]
