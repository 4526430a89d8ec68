"""Hands a file to the stages, and follows it until it is billed."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from examples.billing.crew import Crew, StageFailed
from examples.billing.ledger import Ledger, Progress
from examples.billing.queues import Batch
from examples.billing.transactions import count_transactions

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
    ledger.open_batch(batch, size)
    return Batch(batch, str(path.resolve()))


def follow(batch: Batch, ledger: Ledger, crew: Crew) -> Iterator[Progress]:
    """Ends when the statements are written."""
    last_awake = time.monotonic()
    while True:
        yield (progress := ledger.progress(batch.id))
        if not progress.stale:
            return
        if progress.failure:
            raise StageFailed(f"the file became a dead letter: {progress.failure}")
        crew.revive()
        if not crew.asleep:
            last_awake = time.monotonic()
        elif time.monotonic() - last_awake > _STALLED_AFTER:
            # Even the news of a dead letter was lost, as when the ledger cannot be written.
            raise StageFailed("no work is left, yet the batch is open; see the errors above")
        time.sleep(0.1)
