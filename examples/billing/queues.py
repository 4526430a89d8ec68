"""What travels between the stages."""

from decimal import Decimal
from typing import NamedTuple

from wakeq import Queue


class Batch(NamedTuple):
    id: str
    path: str


class Transaction(NamedTuple):
    batch: str
    line: int
    id: str
    customer: str
    service: str
    amount: Decimal


class Charge(NamedTuple):
    batch: str
    line: int
    id: str
    customer: str
    service: str
    cents: int


class Loss(NamedTuple):
    """News of a dead letter: one line of a batch or, with no line, the batch itself."""

    batch: str
    reason: str
    line: int | None = None
    id: str | None = None


batches = Queue("billing-batches", Batch)
transactions = Queue("billing-transactions", Transaction)
charges = Queue("billing-charges", Charge)
losses = Queue("billing-losses", Loss)
