"""A web app for gunicorn's gevent worker. It publishes the number in each request's path."""

import asyncio
import os

from gevent import monkey

from wakeq import Publisher, Queue

queue = Queue(os.environ["QUEUE_NAME"], int)
publisher = Publisher()
publisher.publish(queue, -1)


def app(environ, start_response):
    assert monkey.is_module_patched("threading")
    publisher.publish(queue, int(environ["PATH_INFO"][1:]))
    # Django refuses to query a database if it finds a running event loop.
    assert asyncio._get_running_loop() is None
    start_response("200 OK", [])
    return [b"published"]
