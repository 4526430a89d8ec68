"""`wakeq publish` and `wakeq notify`."""

import io
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pubsub import Admin, InvalidItem, NotAnnounced, Publisher, PublishError
from pubsub.headers import Headers, check_headers
from pubsub.settings import read_settings
from triggers import ConfigurationError
from wakeq.cli import output
from wakeq.cli.json_items import JsonItems
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    CommandError,
    QueueName,
    counted,
    named_queue,
    no_queue,
    report,
    require_store,
)

if TYPE_CHECKING:  # `wakeq notify` starts faster without it.
    from rich.progress import Progress

Shards = Annotated[
    int | None, typer.Option(min=1, help="The queue's shards.  [default: as many as it has]")
]
_CHUNK = 256 * 1024
_PAUSE = 0.1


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
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A header for every item; repeat for more."),
    ] = None,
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
    headers = _parse_headers(header or [], format)
    file = _open(path)
    existing = _existing_shards(name)
    queue = named_queue(name, shards=shards or existing or 1, format=format.value)
    stored, error = 0, None
    with Publisher() as publisher, _progress(file) as progress:
        bar = progress.add_task(queue.name, total=os.fstat(file.fileno()).st_size or None, items=0)

        def advance(items: int) -> None:
            so_far = progress.tasks[0].fields["items"] + items
            progress.update(bar, completed=reader.bytes_read, items=so_far)

        def interrupt(number: int, frame: object) -> None:
            reader.interrupted = True
            signal.signal(number, signal.SIG_DFL)

        reader = InputReader(file, lines=lines, skip=skip, advance=advance)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, interrupt)
        try:
            for burst in reader.bursts():
                stored += publisher.publish_many(
                    queue, burst, delay=delay, pack=pack, headers=headers
                )
        except PublishError as raised:
            stored, error = stored + raised.stored, raised
    problem = _problem(reader, error, queue.name, stored, skip)
    if as_json or not problem:
        which = "queue" if existing else "the new queue"
        sentence = f"Published {counted(stored, 'item')} to {which} {queue.name!r}"
        report(as_json, sentence, queue=queue.name, stored=stored, ok=not problem)
    if problem:
        raise CommandError(problem)


def _parse_headers(pairs: list[str], format: Format) -> Headers:
    """No error quotes a value, which may be a secret."""
    if pairs and format is not Format.WAKEQ:
        raise typer.BadParameter(f"--format {format} cannot carry headers: leave out one of them")
    headers: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise typer.BadParameter("--header takes NAME=VALUE, as in --header tenant=acme")
        if name in headers:
            raise typer.BadParameter(f"the header {name[:50]!r} is given twice")
        headers[name] = value
    try:
        return check_headers(headers)
    except InvalidItem as error:
        raise typer.BadParameter(str(error)) from None


def _problem(
    reader: "InputReader", error: PublishError | None, queue: str, stored: int, skip: int
) -> str | None:
    """What stopped the load, what is stored, and how to go on."""
    so_far, unconfirmed = f"Stored {counted(stored, 'item')} in queue {queue!r}", False
    read_all = reader.ended and not reader.failure
    if isinstance(error, NotAnnounced):
        cause = f"{_no_trigger(error)}. Run `wakeq notify {queue}` once the bus is back"
        if read_all:
            return f"{so_far}, which is all: do not send them again. {cause}"
    elif isinstance(error, InvalidItem):
        cause = f"Item {skip + stored + 1:,} was refused: {error.__cause__}"
    elif error:
        cause, unconfirmed = str(error.__cause__).rstrip("."), True
    elif read_all:
        return None
    else:
        cause = str(reader.failure or "Interrupted")
    if not stored:
        return f"{cause}. Nothing {'is known to be' if unconfirmed else 'was'} stored"
    rest = "later ones may be stored too" if unconfirmed else "no later one is stored"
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
    queue, settings = named_queue(name), read_settings()
    if not settings.bus:
        raise CommandError("The bus is set to none, so there is nobody to notify: listeners poll")
    if not items:
        require_store(settings.storage)
    shards = shards or _existing_shards(name)
    if not (shards or items):  # With --items, the queue need not exist yet.
        raise no_queue(queue.name)
    with Publisher() as publisher:
        try:
            publisher.notify(named_queue(name, shards=shards or 1), payload_size=items)
        except NotAnnounced as error:
            raise CommandError(_no_trigger(error)) from None
    typer.echo(f"Sent a trigger for queue {queue.name!r}")


def _open(path: Path) -> io.FileIO:
    """Unbuffered, because a thread that waits for input would hold the buffer's lock at exit."""
    if str(path) == "-":
        if sys.stdin.isatty():
            typer.echo("Type one JSON item a line; end with Ctrl-D", err=True)
        return io.FileIO(sys.stdin.fileno(), closefd=False)
    try:
        return io.FileIO(path)
    except OSError as error:
        hint = "; items go in a file or on standard input" if str(path)[0] in '{["' else ""
        raise CommandError(f"Cannot read {path}: {error.strerror}{hint}") from None


def _existing_shards(name: str) -> int:
    queue = named_queue(name)
    with Admin(bus="none") as admin:
        try:
            return admin.shards(queue, patience=FIRST_ANSWER)
        except ConfigurationError:
            return 1  # This identity may add messages but not count. Every queue has shard 0.


def _progress(file: io.FileIO) -> "Progress":
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[items]:,} items"),
        progress.TimeElapsedColumn(),
        console=output.console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty() or file.isatty(),
    )


class InputReader:
    """Reads a file's items on a thread, and gives them in bursts that end when the input pauses.

    Each burst is one `publish_many`, so a failure is reported without waiting for more input.
    """

    def __init__(
        self, file: io.FileIO, *, lines: bool | None, skip: int, advance: Callable[[int], None]
    ) -> None:
        self._file, self._lines, self._to_skip, self._on_progress = file, lines, skip, advance
        self._batches: queue.Queue[list[bytes] | Exception | None] = queue.Queue(2)
        self._batch: list[bytes] = []
        self.bytes_read = 0
        self.ended = self.interrupted = False
        self.failure: Exception | None = None
        threading.Thread(target=self._read_items, name="wakeq-reader", daemon=True).start()

    def bursts(self) -> Iterator[Iterator[bytes]]:
        while not (self.ended or self.interrupted):
            if self._fetch():
                yield self._burst()

    def _burst(self) -> Iterator[bytes]:
        while True:
            for item in self._batch:
                if self.interrupted:
                    return
                yield item
            self._on_progress(len(self._batch))
            if not self._fetch():
                return

    def _fetch(self) -> bool:
        try:
            batch = self._batches.get(timeout=_PAUSE)
        except queue.Empty:
            return False
        if not isinstance(batch, list):
            self.ended, self.failure = True, batch
            return False
        self._batch = batch[self._to_skip :]
        self._to_skip = max(0, self._to_skip - len(batch))
        return True

    def _read_items(self) -> None:
        named_as_lines = str(self._file.name).lower().endswith((".jsonl", ".ndjson"))
        try:
            items = JsonItems(self._read, self._batches.put)
            items.parse(lines=self._lines, named_as_lines=named_as_lines)
        except Exception as error:
            self._batches.put(error)
        else:
            self._batches.put(None)

    def _read(self) -> bytes:
        data = self._file.read(_CHUNK)
        self.bytes_read += len(data)
        return data
