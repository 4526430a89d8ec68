"""Publishes charges for worker.py, which may be started before or after."""

from examples.quickstart.worker import STORAGE, Charge, charges
from wakeq import Publisher

with Publisher(storage=STORAGE) as publisher:
    publisher.publish(charges, Charge(account="a", cents=5))
    publisher.publish(charges, Charge(account="b", cents=7), delay=2)
    publisher.publish_many(charges, (Charge(account="c", cents=n) for n in range(1, 4)))
