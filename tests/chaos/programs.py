"""The publishers and listeners of a chaos run."""

import itertools
import logging
import os
import random
import time

from pydantic import BaseModel

from listener import Delivery, Listener, Retry
from pubsub import Publisher, PublishError, Queue
from tests.support.processes import attend, record


class Job(BaseModel):
    key: str
    seconds: float = 0
    fails_once: bool = False
    padding: str = ""


# Triggers for a busy queue would hide a lost one, so the last queue is seldom used.
QUEUES = {Queue("wide", Job, shards=3): 10, Queue("plain", Job): 10, Queue("rare", Job): 1}


def listen(lease):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    app = Listener(max_idle=0.2)

    def handle(job: Job, delivery: Delivery):
        if job.seconds:
            time.sleep(job.seconds)
        if job.fails_once and delivery.attempt == 1:
            raise Retry("as planned")
        record("handled", job.key)

    for queue in QUEUES:
        app.on(queue, lease=lease, concurrency=8, retry_delay=1)(handle)
    attend(app)
    app.run()


def publish(seed, delays):
    """Records an item as acknowledged only after its call has returned."""
    rng, parent = random.Random(seed), os.getppid()
    jobs = (_job(f"{seed}-{n}", rng) for n in itertools.count())
    with Publisher() as publisher:
        record("ready")
        while os.getppid() == parent:
            (queue,) = rng.choices(list(QUEUES), list(QUEUES.values()))
            batch = list(itertools.islice(jobs, rng.choice([1, 1, 3, 50, 700])))
            delay = rng.choice([0] * 8 + delays)
            try:
                if len(batch) == 1:
                    publisher.publish(queue, batch[0], delay=delay)
                else:
                    publisher.publish_many(queue, batch, delay=delay, pack=len(batch) > 3)
            except PublishError:
                record("refused", len(batch))
            else:
                record("acknowledged", [job.key for job in batch])
            time.sleep(rng.expovariate(8))


def _job(key, rng):
    return Job(
        key=key,
        seconds=rng.uniform(0, 1.5) if rng.random() < 0.002 else 0,
        fails_once=rng.random() < 0.001,
        padding=rng.randbytes(100_000).hex() if rng.random() < 0.0002 else "",  # Needs a blob.
    )
