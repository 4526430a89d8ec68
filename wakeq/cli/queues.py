"""`wakeq peek`, `purge` and `clear-orphans`."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from pubsub import Admin, Queue
from pubsub.settings import read_settings
from wakeq.cli import output
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    Format,
    QueueName,
    Yes,
    confirm,
    counted,
    named_queue,
    no_queue,
    report,
    require_store,
)


@contextlib.contextmanager
def existing_queue(
    name: str, *, needs_bus: bool = False, format: Format = Format.WAKEQ
) -> Iterator[tuple[Admin, Queue[Any]]]:
    """An admin, and the queue with the number of shards that it has in storage."""
    queue, settings = named_queue(name), read_settings(bus=None if needs_bus else "none")
    require_store(settings.storage)
    with Admin(storage=settings.storage, bus=settings.bus or "none") as admin:
        if not (shards := admin.shards(queue, patience=FIRST_ANSWER)):
            raise no_queue(queue.name)
        yield admin, named_queue(name, shards=shards, format=format.value)


def peek(
    name: QueueName,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="The most items.")] = 20,
    format: Annotated[
        Format, typer.Option(help="text or bytes, if the queue has that format.")
    ] = Format.WAKEQ,
    as_json: AsJson = False,
) -> None:
    """Show waiting items without consuming them.

    Delayed and leased items are hidden, and only each shard's first 32 messages can be seen.
    """
    with existing_queue(name, format=format) as (admin, queue):
        items = admin.peek(queue, limit)
        if as_json:
            output.print_json(
                [
                    {"id": item.id, "attempts": item.attempts, "enqueued_at": item.enqueued_at}
                    | output.header_fields(item.headers)
                    | output.body_fields(item.body, item.blob, format)
                    for item in items
                ]
            )
        elif items:
            rows = [
                (i.id, i.attempts, output.when(i.enqueued_at), output.preview(i.body, i.blob))
                for i in items
            ]
            headings = ["Id", ">Attempts", "Enqueued", "Item"]
            output.console().print(output.item_table(headings, rows, [i.headers for i in items]))
        elif hidden := admin.depth(queue).messages:
            output.say(f"Nothing is ready: {counted(hidden, 'message')} delayed or under lease")
        else:
            output.say(f"Queue {queue.name!r} is empty")


def purge(name: QueueName, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete all that a queue holds, but not its dead letters."""

    def show_progress(left: int) -> None:
        with contextlib.suppress(OSError):  # A reader that has gone must not stop the purge.
            typer.echo(f"Still deleting: about {counted(left, 'message')} left", err=True)

    with existing_queue(name) as (admin, queue):
        if not yes:
            held = counted(admin.depth(queue).messages, "message")
            confirm(f"Delete everything in queue {queue.name!r} ({held})?", yes)
        deleted = admin.purge(queue, on_progress=show_progress)
    sentence = f"Deleted about {counted(deleted, 'message')} from queue {queue.name!r}"
    report(as_json, sentence, queue=queue.name, messages=deleted)


def clear_orphans(
    name: QueueName,
    older_than: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Spare blobs younger than this.")
    ] = 3600,
    as_json: AsJson = False,
) -> None:
    """Delete the blobs that a crash or a purge left behind.

    The queue must be empty. Blobs that dead letters name are kept.
    """
    with existing_queue(name) as (admin, queue):
        deleted = admin.clear_orphans(queue, older_than)
    sentence = f"Deleted {counted(deleted, 'blob')} of queue {queue.name!r}"
    report(as_json, sentence, queue=queue.name, blobs=deleted)
