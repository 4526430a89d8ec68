"""The three stages. Each is a listener, and runs in processes of its own.

batches -> initiator -> transactions -> processors -> charges -> controller -> statements
"""

import os
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

from examples.billing.ledger import Ledger
from examples.billing.queues import (
    Batch,
    Charge,
    Loss,
    Transaction,
    batches,
    charges,
    losses,
    transactions,
)
from examples.billing.transactions import read_transactions
from wakeq import DeadLetter, Listener, Reject

RATES = {"card": Decimal("0.029"), "transfer": Decimal("0.008"), "exchange": Decimal("0.0125")}
LEASE = 10  # How long the work of a killed process waits for another.

initiator, processor, controller = Listener(), Listener(), Listener()


@initiator.on(batches, output=transactions, lease=LEASE)
def split(batch: Batch) -> Iterator[Transaction]:
    yield from read_transactions(Path(batch.path), batch.id)


@initiator.on_dead_letter
def report_lost_batch(letter: DeadLetter) -> None:
    batch = batches.codec.decode(letter.body)
    initiator.publisher.publish(losses, Loss(batch.id, letter.reason))


# Rating never waits for anything, so more threads would gain nothing. More processes do.
@processor.on(transactions, output=charges, concurrency=1, lease=LEASE)
def rate(transaction: Transaction) -> Charge:
    batch, line, id, customer, service, amount = transaction
    if service not in RATES:
        raise Reject(f"there is no rate for the service {service!r}")
    cents = (100 * amount * RATES[service]).to_integral_value(ROUND_HALF_UP)
    return Charge(batch, line, id, customer, service, int(cents))


@processor.on_dead_letter
def report_lost_transaction(letter: DeadLetter) -> None:
    lost = transactions.codec.decode(letter.body)
    processor.publisher.publish(losses, Loss(lost.batch, letter.reason, lost.line, lost.id))


# A kill at any point brings these items back, and the rerun does whatever was left undone.
@controller.on_batch(charges, size=5000, concurrency=1, lease=LEASE)
def book(news: list[Charge]) -> None:
    with open_ledger() as ledger:
        ledger.add_charges(news)
        ledger.write_due_statements()


@controller.on_batch(losses, concurrency=1, lease=LEASE)
def write_off(news: list[Loss]) -> None:
    with open_ledger() as ledger:
        ledger.add_losses(news)
        ledger.write_due_statements()


@controller.on_dead_letter
def report_lost_charge(letter: DeadLetter) -> None:
    if letter.queue == charges.name:  # To report a lost loss would never end.
        lost = charges.codec.decode(letter.body)
        controller.publisher.publish(losses, Loss(lost.batch, letter.reason, lost.line, lost.id))


def open_ledger() -> Ledger:
    return Ledger(Path(os.environ["BILLING_FOLDER"]))
