"""The three stages. Each is a listener, and runs in processes of its own.

batches -> initiator -> transactions -> processors -> ended -> controller -> statements

A file's transactions are one job, so wakeq counts them and tells the controller when all are done.
"""

import os
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

from examples.billing.ledger import Charge, Ledger
from examples.billing.queues import Batch, Transaction, batches, ended, transactions
from examples.billing.transactions import read_transactions
from wakeq import Delivery, JobStatus, Listener, Reject

RATES = {"card": Decimal("0.029"), "transfer": Decimal("0.008"), "exchange": Decimal("0.0125")}
LEASE = 10  # How long the work of a killed process waits for another.

initiator, processor, controller = Listener(), Listener(), Listener()


# If this runs again after a kill, the id makes it the same job, and each line still counts once.
@initiator.on(batches, lease=LEASE)
def split(batch: Batch) -> None:
    initiator.publisher.submit_many(
        transactions,
        read_transactions(Path(batch.path), batch.id),
        id=batch.run,
        then=ended,
        headers={"batch": batch.id, "size": str(batch.size)},
    )


# A list that fails is halved until the transactions at fault are alone, so only they die.
@processor.on_batch(transactions, size=5000, concurrency=1, lease=LEASE)
def book(news: list[Transaction]) -> None:
    charges = [rate(transaction) for transaction in news]
    with open_ledger() as ledger:
        ledger.add_charges(charges)


def rate(transaction: Transaction) -> Charge:
    batch, _, id, customer, service, amount = transaction
    if service not in RATES:
        raise Reject(f"there is no rate for the service {service!r}")
    cents = (100 * amount * RATES[service]).to_integral_value(ROUND_HALF_UP)
    return Charge(id, batch, customer, service, int(cents))


@controller.on(ended, concurrency=1, lease=LEASE)
def write_statements(job: JobStatus, delivery: Delivery) -> None:
    # A job also ends if it is cancelled, or if its initiator never finishes it.
    if job.done + job.dead == int(delivery.headers["size"]):
        with open_ledger() as ledger:
            ledger.close_batch(delivery.headers["batch"])


def open_ledger() -> Ledger:
    return Ledger(Path(os.environ["BILLING_FOLDER"]))
