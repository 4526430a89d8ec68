"""A Celery project, for the tests and for the stock workers that they start."""

import json
import os
import signal
import time
from pathlib import Path

from celery import Celery
from celery.exceptions import Reject
from kombu import Exchange, Queue
from kombu.common import Broadcast

from tests.support.waiting import wait_until

NEWS = Exchange("news", type="topic")


def make_app(folder, queue, settings):
    """Each task that starts adds a line to the journal in `folder`."""
    app = Celery("project", set_as_current=False)
    app.conf.update(
        broker_transport="wakeq.celery:Transport",
        result_backend=f"file://{folder}/results",
        task_default_queue=queue,
        task_queues=[
            Queue(queue),
            Queue(f"{queue}.Sport_News", NEWS, "sport.#"),
            Queue(f"{queue}.all_news", NEWS, "#.news"),
            Broadcast("everyone"),
        ],
    )
    app.conf.update(settings)

    def record(task, label):
        info = task.request.delivery_info
        entry = {"label": label, "at": time.time(), "redelivered": info["redelivered"]}
        with open(Path(folder, "journal"), "a") as journal:
            journal.write(json.dumps(entry) + "\n")

    def task(**options):
        return lambda fn: app.task(name=fn.__name__, shared=False, **options)(fn)

    @task()
    def add(a, b):
        return a + b

    @task()
    def total(numbers):
        return sum(numbers)

    @task(bind=True, ignore_result=True)
    def note(self, label):
        record(self, label)

    @task(bind=True, acks_late=True, ignore_result=True)
    def hold(self, label, gate):
        record(self, label)
        wait_until(Path(folder, gate).exists, 100)

    @task(bind=True)
    def succeed_on_retry(self):
        if not self.request.retries:
            raise self.retry(countdown=0.1)
        return self.request.retries

    @task(bind=True, acks_late=True, ignore_result=True)
    def reject(self, label, requeue):
        record(self, label)
        raise Reject("no", requeue=requeue)

    @task(bind=True, acks_late=True, reject_on_worker_lost=True)
    def kill_first_process(self):
        if not self.request.delivery_info["redelivered"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return "survived"

    return app


if "CELERY_PROJECT" in os.environ:
    app = make_app(*json.loads(os.environ["CELERY_PROJECT"]))
