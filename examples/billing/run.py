"""Hands a file to the stages, and follows it until it is billed."""

import hashlib
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from examples.billing.crew import Crew, StageFailed
from examples.billing.ledger import Ledger
from examples.billing.queues import Batch, Transaction, batches, transactions
from examples.billing.transactions import count_transactions
from wakeq import DeadLetter, JobNotFound, JobStatus, Publisher

_STALLED_AFTER = 15


def admit(source: Path, ledger: Ledger) -> Batch:
    """Check the file and open its batch. The stages get a copy, which cannot change under them."""
    inbox = ledger.folder / "inbox"
    inbox.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=inbox) as scratch:
        copy = Path(shutil.copyfile(source, Path(scratch, "copy")))
        size = count_transactions(copy)
        with copy.open("rb") as file:
            batch = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        path = copy.replace(inbox / f"{batch}.csv")
    ledger.open_batch(batch)
    return Batch(batch, str(path.resolve()), size, run=f"{batch}-{secrets.token_hex(4)}")


def run_batch(
    batch: Batch, publisher: Publisher, ledger: Ledger, crew: Crew
) -> Iterator[JobStatus]:
    """Yields the status of the batch's transactions, until the statements are written."""
    splitting = publisher.submit(batches, batch, id=batch.run)
    billing = publisher.job(transactions, batch.run)
    last_awake = time.monotonic()
    while True:
        try:
            status = billing.status()
        except JobNotFound:  # The initiator has yet to submit it.
            status = JobStatus(batch.run, "waiting", None, 0, 0)
        yield status
        if status.state == "cancelled":
            raise StageFailed("its job was cancelled")
        if status.has_ended and ledger.is_closed(batch.id):
            return
        if status.total != batch.size and (split := splitting.status()).dead:
            raise StageFailed(f"the file became a dead letter: {split.reason}")
        crew.revive()
        if not crew.asleep:
            last_awake = time.monotonic()
        elif time.monotonic() - last_awake > _STALLED_AFTER:
            # The controller has given up, as when the statements cannot be written.
            raise StageFailed("no work is left, yet the batch is open; see the errors above")
        time.sleep(0.25)


def unbilled(
    batch: Batch, letters: Iterable[DeadLetter], ledger: Ledger
) -> list[tuple[Transaction, str]]:
    """The batch's dead transactions, each with its reason, unless another run has billed them."""
    dead = {letter.item: letter.reason for letter in letters}
    return sorted(
        (each, reason)
        for each, reason in dead.items()
        if each.batch == batch.id and not ledger.is_charged(each.id)
    )
