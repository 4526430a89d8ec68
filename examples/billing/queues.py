"""What travels between the stages."""

from decimal import Decimal
from typing import NamedTuple

from wakeq import JobStatus, Queue


class Batch(NamedTuple):
    id: str
    """The same for each run of the same file."""
    path: str
    size: int
    run: str
    """The id of this run's two jobs: the one that splits the file, and the one that bills it."""


class Transaction(NamedTuple):
    batch: str
    line: int
    id: str
    customer: str
    service: str
    amount: Decimal


batches = Queue("billing-batches", Batch)
transactions = Queue("billing-transactions", Transaction)
ended = Queue("billing-ended", JobStatus)
