"""`wakeq publish` and `wakeq notify`."""

import io
import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    Failure,
    QueueName,
    counted,
    named_queue,
    no_queue,
    report,
    require_store,
)

if TYPE_CHECKING:
    from rich.progress import Progress

    from pubsub import PublishError
    from wakeq.cli.feed import Feed

Shards = Annotated[
    int | None, typer.Option(min=1, help="The queue's shards.  [default: as many as it has]")
]


class Format(StrEnum):
    WAKEQ = "wakeq"
    JSON = "json"
    BASE64 = "base64"


def publish(
    name: QueueName,
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="The items; - for standard input.")
    ] = Path("-"),
    delay: Annotated[
        int, typer.Option(min=0, max=604_800, metavar="SECONDS", help="Hide the items this long.")
    ] = 0,
    pack: Annotated[bool, typer.Option(help="Put many items in each message.")] = True,
    shards: Shards = None,
    format: Annotated[
        Format, typer.Option(help="json and base64 write bare items, for other consumers.")
    ] = Format.WAKEQ,
    lines: Annotated[
        bool | None,
        typer.Option("--lines/--array", help="Whether an array is one item, or holds the items."),
    ] = None,
    skip: Annotated[int, typer.Option(min=0, help="Leave out this many items, to resume.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Publish JSON Lines or a JSON array, of any size.

    Items are stored exactly as they are written. A bad one stops the load, and the error says
    which line it is on and how many items were stored before it.
    """
    from pubsub import Publisher, PublishError
    from wakeq.cli.feed import Feed

    file = _open(path)
    existing = _existing_shards(name)
    queue = named_queue(name, shards=shards or existing or 1, format=format.value)
    stored, refusal = 0, None
    with Publisher() as publisher, _progress(file) as progress:
        bar = progress.add_task(queue.name, total=os.fstat(file.fileno()).st_size or None, items=0)

        def advance(items: int) -> None:
            so_far = progress.tasks[0].fields["items"] + items
            progress.update(bar, completed=feed.bytes_read, items=so_far)

        def interrupt(number: int, frame: object) -> None:
            feed.interrupted = True
            signal.signal(number, signal.SIG_DFL)

        feed = Feed(file, lines=lines, skip=skip, advance=advance)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, interrupt)
        try:
            for burst in feed.bursts():
                stored += publisher.publish_many(queue, burst, delay=delay, pack=pack)
        except PublishError as error:
            stored, refusal = stored + error.stored, error
    problem = _problem(feed, refusal, queue.name, stored, skip)
    if as_json or not problem:
        which = "queue" if existing else "the new queue"
        sentence = f"Published {counted(stored, 'item')} to {which} {queue.name!r}"
        report(as_json, sentence, queue=queue.name, stored=stored, ok=not problem)
    if problem:
        raise Failure(problem)


def _problem(
    feed: "Feed", refusal: "PublishError | None", queue: str, stored: int, skip: int
) -> str | None:
    """What stopped the load, what is stored, and how to go on."""
    from pubsub import InvalidItem, NotAnnounced

    so_far, in_doubt = f"Stored {counted(stored, 'item')} in queue {queue!r}", False
    read_all = feed.ended and not feed.failure
    if isinstance(refusal, NotAnnounced):
        cause = f"{_no_trigger(refusal)}. Run `wakeq notify {queue}` once the bus is back"
        if read_all:
            return f"{so_far}, which is all: do not send them again. {cause}"
    elif isinstance(refusal, InvalidItem):
        cause = f"Item {skip + stored + 1:,} was refused: {refusal.__cause__}"
    elif refusal:
        cause, in_doubt = str(refusal.__cause__).rstrip("."), True
    elif read_all:
        return None
    else:
        cause = str(feed.failure or "Interrupted")
    if not stored:
        return f"{cause}. Nothing {'is known to be' if in_doubt else 'was'} stored"
    rest = "later ones may be stored too" if in_doubt else "no later one is stored"
    return f"{cause}. {so_far}; {rest}. To go on from there, pass --skip {skip + stored}"


def _no_trigger(error: Exception) -> str:
    return f"No trigger got through: {error.__cause__ or 'the bus did not answer'}".rstrip(".")


def notify(
    name: QueueName,
    items: Annotated[
        int,
        typer.Option(min=0, max=10**11, help="Items to expect: listeners look for them for 10 s."),
    ] = 0,
    shards: Shards = None,
) -> None:
    """Send a trigger, for work that was stored without one."""
    from pubsub import NotAnnounced, Publisher
    from pubsub.settings import read_settings

    queue, settings = named_queue(name), read_settings()
    if not settings.bus:
        raise Failure("The bus is set to none, so there is nobody to notify: listeners poll")
    if not items:
        require_store(settings.storage)
    shards = shards or _existing_shards(name)
    if not (shards or items):  # Items that are yet to come may be the queue's first.
        raise no_queue(queue.name)
    with Publisher() as publisher:
        try:
            publisher.notify(named_queue(name, shards=shards or 1), payload_size=items)
        except NotAnnounced as error:
            raise Failure(_no_trigger(error)) from None
    typer.echo(f"Sent a trigger for queue {queue.name!r}")


def _open(path: Path) -> io.FileIO:
    """Unbuffered: a buffer's lock, held by a thread that waits for input, would hinder exit."""
    if str(path) == "-":
        if sys.stdin.isatty():
            typer.echo("Type one JSON item a line; end with Ctrl-D", err=True)
        return io.FileIO(sys.stdin.fileno(), closefd=False)
    try:
        return io.FileIO(path)
    except OSError as error:
        hint = "; items go in a file or on standard input" if str(path)[0] in '{["' else ""
        raise Failure(f"Cannot read {path}: {error.strerror}{hint}") from None


def _existing_shards(name: str) -> int:
    from pubsub import Admin
    from triggers import ConfigurationError

    queue = named_queue(name)
    with Admin(bus="none") as admin:
        try:
            return admin.shards(queue, patience=FIRST_ANSWER)
        except ConfigurationError:
            return 1  # The right to add is not the right to count. Every queue has shard 0.


def _progress(file: io.FileIO) -> "Progress":
    from rich import progress

    from wakeq.cli.output import console

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[items]:,} items"),
        progress.TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty() or file.isatty(),
    )
