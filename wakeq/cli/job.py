"""`wakeq job show`, `wait` and `cancel`."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

from pubsub import Job, JobStatus, Publisher, Queue
from pubsub.codec import RawJson
from pubsub.settings import read_settings
from triggers import WakeqError
from triggers._runtime.text import printable
from wakeq.cli import output
from wakeq.cli.queues import existing_queue
from wakeq.cli.shared import AsJson, QueueName, report, with_settings

job = typer.Typer(help="Show a job, wait for it or cancel it.")

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]

# 1 and 2 mean that the command itself failed, as for every command.
_EXIT_CODES = {"done": 0, "failed": 3, "cancelled": 4, "waiting": 5, "running": 5}
_ENDED_ALREADY = 6
_REDRAW_EVERY = 0.5


@job.command()
@with_settings
def show(name: QueueName, id: JobId, as_json: AsJson = False) -> None:
    """Show how far a job has got, and its result."""
    with _named_job(name, id, needs_bus=False) as found:
        _print(found, found.status(), as_json)


@job.command()
@with_settings
def wait(
    name: QueueName,
    id: JobId,
    timeout: Annotated[
        int | None,
        typer.Option(min=0, max=10**9, metavar="SECONDS", help="Stop waiting after this long."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until a job has ended, and show it.

    Exits with 0 if it is done, 3 if it failed, 4 if it was cancelled, and 5 at the timeout.
    """
    with _named_job(name, id, needs_bus=True) as found:
        status = wait_with_progress(found, timeout)
        _print(found, status, as_json)
    raise exit_for(status)


@job.command()
@with_settings
def cancel(name: QueueName, id: JobId, as_json: AsJson = False) -> None:
    """Drop what a job has not started, and stop what it has.

    Exits with 6 if the job was already done or had failed.
    """
    with _named_job(name, id, needs_bus=True) as found:
        status = found.cancel()
    report(as_json, summary(status), **asdict(status))
    raise typer.Exit(0 if status.state == "cancelled" else _ENDED_ALREADY)


def wait_with_progress(job: Job[Any], timeout: float | None = None) -> JobStatus:
    """Gives the status at the end or at the timeout. Only a terminal's bar costs further reads."""
    waited = threading.Event()

    def keep_drawing(update: output.UpdateBar) -> None:
        while not waited.is_set():
            with contextlib.suppress(WakeqError):  # The wait meets it too, and reports it.
                status = job.status()
                finished = status.done + status.dead
                update(
                    description=printable(status.note) or status.state.capitalize(),
                    completed=finished or status.progress or 0,
                    total=status.total,
                    items=finished,
                )
            waited.wait(_REDRAW_EVERY)

    with output.progress_bar("Running") as update:
        drawing = threading.Thread(target=keep_drawing, args=[update], daemon=True)
        if update:
            drawing.start()
        try:
            return job.wait(timeout)
        except TimeoutError:
            return job.status()
        finally:
            waited.set()
            if update:
                drawing.join(1)


def exit_for(status: JobStatus) -> typer.Exit:
    return typer.Exit(_EXIT_CODES[status.state])


def summary(status: JobStatus) -> str:
    state = {"failed": "has failed", "cancelled": "is cancelled"}.get(status.state)
    sentence = f"Job {status.id!r} {state or f'is {status.state}'}: {_counts(status)}"
    return f"{sentence}. Reason: {status.reason}" if status.reason else sentence


def _counts(status: JobStatus) -> str:
    total = "(more are being stored)" if status.total is None else f"of {status.total:,}"
    return f"{status.done:,} done and {status.dead:,} dead {total}"


@contextlib.contextmanager
def _named_job(name: str, id: str, *, needs_bus: bool) -> Iterator[Job[Any]]:
    settings = read_settings(bus=None if needs_bus else "none")
    with existing_queue(name, may_be_missing=True) as (_, stored):
        queue = Queue(stored.name, RawJson, shards=stored.shards, result=RawJson)
    with Publisher(storage=settings.storage, bus=settings.bus or "none") as publisher:
        try:
            found = publisher.job(queue, id)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        yield found


def _print(job: Job[Any], status: JobStatus, as_json: bool) -> None:
    result = job.result(0) if status.state == "done" else None
    if as_json:
        fields = output.body_fields(bytes(result), None, name="result") if result else {}
        output.print_json(asdict(status) | fields)
        return
    output.say(f"id:       {status.id}")
    output.say(f"state:    {status.state}")
    output.say(f"items:    {_counts(status)}")
    if status.progress is not None and status.state != "done":
        output.say(f"progress: {status.progress:.0%} {status.note}".rstrip())
    if status.reason:
        output.say(f"reason:   {status.reason}")
    if result:
        output.say(f"result:   {output.text_of(result)}")
