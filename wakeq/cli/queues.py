"""`wakeq peek`, `scheduled`, `pause`, `resume`, `purge` and `clear-orphans`."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from pubsub import Admin, NotAnnounced, Queue
from pubsub.admin import Waiting
from pubsub.settings import Options, read_settings
from triggers._runtime.text import counted
from wakeq.cli import output
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    CommandError,
    Format,
    QueueName,
    Yes,
    confirm,
    label,
    named_queue,
    report,
    require_scheduled,
    require_store,
)
from wakeq.cli.topics import refuse_topic_name

Limit = Annotated[int, typer.Option("--limit", "-n", min=1, help="The most items.")]
ItemFormat = Annotated[Format, typer.Option(help="text or bytes, if the queue has that format.")]


@contextlib.contextmanager
def existing_queue(
    name: str,
    *,
    needs_bus: bool = False,
    format: Format = Format.WAKEQ,
    may_be_missing: bool = False,
    options: Options | None = None,
) -> Iterator[tuple[Admin, Queue[Any]]]:
    """An admin, and the queue with the number of shards that it has in storage.

    `options` are the settings in a listener's code.
    """
    options = options.copy() if options else {}
    if not needs_bus:
        options["bus"] = "none"
    queue, settings = named_queue(name), read_settings(**options)
    require_store(settings.storage)
    with Admin(**options) as admin:
        if not (shards := admin.shards(queue, patience=FIRST_ANSWER)):
            refuse_topic_name(queue, settings)
            if not may_be_missing:
                scheduled = admin.scheduled(queue, 1) if settings.records else None
                require_scheduled(label(queue), scheduled)
        yield admin, named_queue(name, shards=shards or 1, format=format)


def peek(
    name: QueueName, limit: Limit = 20, format: ItemFormat = Format.WAKEQ, as_json: AsJson = False
) -> None:
    """Show waiting items without consuming them.

    Delayed and leased items are hidden, and only each shard's first 32 messages can be seen.
    """
    with existing_queue(name, format=format) as (admin, queue):
        items = admin.peek(queue, limit)
        if as_json:
            output.print_json([_fields(item, format) for item in items])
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
            output.say(f"Queue {label(queue)!r} is empty")


def scheduled(
    name: QueueName, limit: Limit = 20, format: ItemFormat = Format.WAKEQ, as_json: AsJson = False
) -> None:
    """Show items that wait for their time, and the schedule.

    The earliest come first. Waits of up to a minute stay in the queue itself, and are not listed.
    """
    with existing_queue(name, format=format) as (admin, queue):
        found, paused = admin.scheduled(queue, limit), admin.is_paused(queue)
    items = found.items
    if as_json:
        listed = [{"due_at": item.due_at} | _fields(item, format) for item in items]
        schedule = {"schedule": found.schedule, "next_tick": found.next_tick}
        output.print_json({"queue": queue.name, "paused": paused, **schedule, "items": listed})
        return
    if paused:
        output.say(f"Queue {label(queue)!r} is paused, so nothing runs until `wakeq resume`")
    if found.next_tick:
        output.say(f"The schedule {found.schedule} is next due at {output.when(found.next_tick)}")
    if items:
        rows = [
            (output.when(i.due_at), i.id, i.attempts, output.preview(i.body, i.blob)) for i in items
        ]
        headings = ["Due", "Id", ">Attempts", "Item"]
        output.console().print(output.item_table(headings, rows, [i.headers for i in items]))
    elif not found.next_tick:
        output.say(f"Queue {label(queue)!r} has no timer and no schedule")


def _fields(item: Waiting, format: Format) -> dict[str, object]:
    facts = {"id": item.id, "attempts": item.attempts, "enqueued_at": item.enqueued_at}
    body = output.body_fields(item.body, item.blob, format)
    return facts | output.header_fields(item.headers) | body


def pause(name: QueueName, as_json: AsJson = False) -> None:
    """Make listeners start no more of a queue's items.

    They finish what is running. The queue still takes items, and stays paused across restarts.
    """
    _set_paused(name, True, as_json)


def resume(name: QueueName, as_json: AsJson = False) -> None:
    """Let listeners run a paused queue again."""
    _set_paused(name, False, as_json)


def _set_paused(name: str, paused: bool, as_json: bool) -> None:
    with existing_queue(name, needs_bus=True) as (admin, queue):
        sentence = f"Queue {label(queue)!r} is {'paused' if paused else 'resumed'}"
        try:
            (admin.pause if paused else admin.resume)(queue)
        except NotAnnounced:
            raise CommandError(
                f"{sentence}, but running listeners could not be told. "
                "Run this again once the bus is back"
            ) from None
    report(as_json, sentence, queue=queue.name, paused=paused)


def purge(name: QueueName, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete a queue's messages and timers, but not its dead letters.

    Its unfinished jobs are cancelled. Its schedule stays, and so does a pause.
    """

    def show_progress(left: int) -> None:
        with contextlib.suppress(OSError):  # A reader that has gone must not stop the purge.
            typer.echo(f"Still deleting: about {counted(left, 'message')} left", err=True)

    with existing_queue(name, needs_bus=True) as (admin, queue):  # For the jobs that it cancels.
        if not yes:
            depth = admin.depth(queue)
            held = counted(depth.messages, "message")
            held += f", {depth.timers:,} of them in timers" if depth.timers else ""
            confirm(f"Delete everything in queue {label(queue)!r} ({held})?", yes)
        deleted = admin.purge(queue, on_progress=show_progress)
    sentence = f"Deleted about {counted(deleted, 'message')} from queue {label(queue)!r}"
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
    sentence = f"Deleted {counted(deleted, 'blob')} of queue {label(queue)!r}"
    report(as_json, sentence, queue=queue.name, blobs=deleted)
