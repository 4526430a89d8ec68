"""Publishers that the field cases run as processes."""

import os
import sys
import warnings

from pubsub import Publisher, Queue
from tests.support.processes import record


def publish_around_a_fork(queue):
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    queue = Queue(queue)
    with Publisher() as publisher:
        publisher.publish(queue, {"n": "before"})
        child = os.fork()
        publisher.publish(queue, {"n": "parent" if child else "child"})
        if child:
            if status := os.waitpid(child, 0)[1]:
                sys.exit(f"The child ended with status {status}")
            publisher.publish(queue, {"n": "after"})
    record("closed", "parent" if child else "child")
