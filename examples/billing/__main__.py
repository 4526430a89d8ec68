"""The command: `python -m examples.billing --help`."""

import os
import secrets
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress

from examples.billing import queues, transactions
from examples.billing.crew import Crew, StageFailed
from examples.billing.ledger import Ledger
from examples.billing.run import admit, run_batch, unbilled
from examples.billing.statements import money
from wakeq import Admin, Publisher, WakeqError

PRICE = 0.004 / 10_000  # US dollars a request: Azure's list price in July 2024.
LOSSES_SHOWN = 10

command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@command.command()
def main(
    file: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="A CSV: id, customer, service, amount."),
    ] = None,
    generate: Annotated[int, typer.Option(min=1, help="Transactions, if no file.")] = 100_000,
    processors: Annotated[int, typer.Option(min=1, max=64)] = 2,
    deadline: Annotated[float, typer.Option(min=0, help="In seconds.")] = 60,
    out: Annotated[Path, typer.Option(file_okay=False)] = Path(".wakeq/billing"),
) -> None:
    """Bill a file of transactions. Exits with 1 if any is left unbilled."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        os.environ["BILLING_FOLDER"] = str(out)
        os.environ.setdefault("WAKEQ_STORAGE", str(out.resolve() / "queues"))
        if file is None:
            file = out / "generated.csv"
            transactions.generate(file, generate, seed=secrets.randbits(32))
            print(f"Generated {file}")
        all_billed = bill(file, out, processors, deadline)
    except transactions.BadFile as error:
        raise SystemExit(f"Nothing was billed. {file}, {error}") from None
    except (StageFailed, WakeqError, OSError) as error:
        raise SystemExit(f"The batch is not complete: {error}") from None
    raise typer.Exit(0 if all_billed else 1)


def bill(file: Path, out: Path, processors: int, deadline: float) -> bool:
    began = time.monotonic()
    with Ledger(out) as ledger, Publisher() as publisher:
        batch = admit(file, ledger)
        earlier = ledger.totals(batch.id).charges
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Crew(processors) as crew, Progress(*columns) as bar:
            task = bar.add_task("Billing", total=batch.size)
            for status in run_batch(batch, publisher, ledger, crew):
                bar.update(task, completed=status.done + status.dead)
            took = time.monotonic() - began
        all_billed = show_result(ledger, batch, earlier)
        verdict = "met" if took <= deadline else "MISSED"
        print(f"Time         {took:.1f} s; the deadline of {deadline:g} s was {verdict}")
        show_cost(crew.requests + publisher.requests, crew.queues)
    return all_billed


def show_result(ledger: Ledger, batch: queues.Batch, earlier: int) -> bool:
    """`earlier` is how many charges the batch had before this run."""
    with Admin() as admin:
        losses = unbilled(batch, admin.dead_letters(queues.transactions), ledger)
    totals, statements = ledger.totals(batch.id), ledger.statements(batch.id)
    billed = totals.charges - earlier
    before = batch.size - billed - len(losses)
    print(f"Transactions {billed:,} billed now, {before:,} before, {len(losses):,} dead")
    for lost, reason in losses[:LOSSES_SHOWN]:
        print(f"Dead letter  line {lost.line}, id {lost.id!r}: {reason}")
    if len(losses) > LOSSES_SHOWN:
        print(f"             and {len(losses) - LOSSES_SHOWN:,} more")
    print(f"Total        {money(totals.cents)}")
    print(f"Statements   {statements if statements.exists() else 'none'}")
    return not losses


def show_cost(requests: int, polled_queues: int) -> None:
    polls = polled_queues * 24 * 3600
    print(f"Storage      {requests:,} requests, or ${requests * PRICE:.5f} on Azure")
    print("Idle day     0 requests; on Azure, triggers need Service Bus, which has its own fee")
    print(f"If polled    {polls:,} more a day, or ${polls * PRICE:.2f}, at one poll a second")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    command()
