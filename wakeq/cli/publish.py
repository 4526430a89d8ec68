"""`wakeq publish` and `wakeq notify`."""

import contextlib
import io
import itertools
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from pubsub import Admin, InvalidItem, NotAnnounced, Publisher, PublishError, Queue
from pubsub.codec import RawJson
from pubsub.headers import Headers, check_headers
from pubsub.packing import new_id
from pubsub.settings import read_settings
from pubsub.topics import NoSubscribers, Subscriber, Topic
from triggers import ConfigurationError
from triggers._runtime.text import counted
from wakeq.cli import output
from wakeq.cli.decoding import BadInput, Read
from wakeq.cli.job import exit_for, summary, wait_with_progress
from wakeq.cli.json_items import JsonItems
from wakeq.cli.plain_items import text_lines, whole_bytes, whole_text
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    CommandError,
    Format,
    QueueName,
    flag_value,
    label,
    named_queue,
    no_queue,
    report,
    require_store,
)
from wakeq.cli.topics import subscribers_of

Shards = Annotated[
    int | None, typer.Option(min=1, help="The queue's shards.  [default: as many as it has]")
]
_CHUNK = 256 * 1024
_PAUSE = 0.1
_STDIN = Path("-")
_TIME_EXAMPLE = "2030-01-31T09:00+01:00"

Split = Callable[[Read, Callable[[list[Any]], None], Path], None]
"""Reads one file, and emits its items in batches."""


class Kind(StrEnum):
    QUEUE = "queue"
    TOPIC = "topic"


def publish(
    name: Annotated[
        str, typer.Argument(metavar="QUEUE|TOPIC", help="A queue, a topic or TOPIC/SUBSCRIBER.")
    ],
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE", help="The items; - for standard input.")
    ] = None,
    to: Annotated[
        Kind | None,
        typer.Option(help="What the name is.  [default: the one that exists, or a new queue]"),
    ] = None,
    delay: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Run the items no sooner than this.")
    ] = 0,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help=f"Or no sooner than this, as in {_TIME_EXAMPLE}."),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A header for every item; repeat for more."),
    ] = None,
    pack: Annotated[bool, typer.Option(help="Put many items in each message.")] = True,
    shards: Shards = None,
    format: Annotated[
        Format,
        typer.Option(help="The queue's format. text takes each line, and bytes each file."),
    ] = Format.WAKEQ,
    whole: Annotated[
        bool, typer.Option("--whole", help="With --format text: each file is one item.")
    ] = False,
    lines: Annotated[
        bool | None,
        typer.Option("--lines/--array", help="Whether an array is one item, or holds the items."),
    ] = None,
    skip: Annotated[int, typer.Option(min=0, help="Leave out this many items, to resume.")] = 0,
    wait: Annotated[
        bool, typer.Option("--wait", help="Submit the items as one job, and wait for its end.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Publish JSON, lines of text or whole files.

    JSON may be JSON Lines or one array, of any size. Items are stored exactly as they are written.
    A bad one stops the load, and the error says where it is and how many were stored before it.
    """
    if at is not None and delay:
        raise typer.BadParameter("give --at or --delay, not both")
    due = None if at is None else _parse_time(at)
    headers = _parse_headers(header or [], format)
    split, paths = _splitter(format, lines, whole), paths or [_STDIN]
    size = sum(map(_size_of, paths))
    typed = _STDIN in paths and sys.stdin.isatty()
    if typed:
        typer.echo("Type the input; end with Ctrl-D", err=True)
    queue, is_new = _destination(name, to, shards, format)
    if wait and (isinstance(queue, Topic) or format is not Format.WAKEQ):
        raise typer.BadParameter("--wait needs a queue or a subscriber, with the default --format")
    stored, error, job_id = 0, None, new_id() if wait else None
    bar = output.progress_bar(label(queue), size or None, hidden=typed)
    with Publisher() as publisher, bar as update_bar:

        def interrupt(number: int, frame: object) -> None:
            reader.interrupted = True
            signal.signal(number, signal.SIG_DFL)

        reader = _InputReader(paths, split, skip, update_bar)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, interrupt)
        try:
            if job_id:
                items = itertools.chain.from_iterable(reader.bursts())
                publisher.submit_many(
                    queue, items, id=job_id, delay=delay, at=due, pack=pack, headers=headers
                )
                stored = reader.items_given
            else:
                for burst in reader.bursts():
                    stored += publisher.publish_many(
                        queue, burst, delay=delay, at=due, pack=pack, headers=headers
                    )
        except PublishError as raised:
            stored, error = stored + raised.stored, raised
        except (ValueError, OverflowError) as raised:  # The wait is too long.
            raise typer.BadParameter(str(raised)) from None
    problem = _problem(reader, error, queue, stored, skip)
    which = f"{'the new ' if is_new else ''}{_kind(queue)} {label(queue)!r}"
    sentence = f"Published {counted(stored, 'item')} to {which}"
    facts: dict[str, Any] = {_kind(queue): queue.name, "stored": stored, "ok": not problem}
    if job_id and not problem:
        typer.echo(f"{sentence} as job {job_id}", err=True)
        _wait_for_job(queue, job_id, as_json, facts)
    elif as_json or not problem:
        report(as_json, sentence, **facts)
    if problem:
        raise CommandError(problem)


def _wait_for_job(queue: Queue[Any], id: str, as_json: bool, facts: dict[str, Any]) -> None:
    """A signal now ends only the wait, and the job goes on."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with Publisher() as publisher:
        status = wait_with_progress(publisher.job(queue, id))
    report(as_json, summary(status), **facts | {"ok": status.state == "done"}, job=asdict(status))
    raise exit_for(status)


def _destination(
    name: str, to: Kind | None, shards: int | None, format: Format
) -> tuple[Queue[Any], bool]:
    """Gives the queue or topic, and whether publishing will create it."""
    _check_bus_topic()
    queue = named_queue(name)
    existing = _existing_shards(name)
    if isinstance(queue, Subscriber):
        if to is Kind.TOPIC:
            raise typer.BadParameter("--to topic takes a topic's name, with no subscriber")
        if existing == 0:
            raise no_queue(label(queue))
    elif to is None and subscribers_of(name, read_settings(bus="none")):
        if existing:
            raise CommandError(f"{name!r} is a queue and a topic: pass --to queue or --to topic")
        to = Kind.TOPIC
    if to is not Kind.TOPIC:
        return named_queue(name, shards=shards or existing or 1, format=format), existing == 0
    if shards or format is not Format.WAKEQ:
        raise typer.BadParameter(f"{name!r} is a topic, which takes no --shards or --format")
    return Topic(name, RawJson), False


def _check_bus_topic() -> None:
    """--topic looks like the way to publish to a topic, and would send the triggers astray."""
    with contextlib.suppress(ValueError):  # A bus topic may have a name that no topic can.
        if (name := flag_value("topic")) and subscribers_of(name, read_settings(bus="none")):
            raise typer.BadParameter(
                "--topic is the Service Bus topic that carries triggers. To publish to the topic "
                f"{name!r}, run `wakeq publish {name} FILE`. If you mean the bus topic, "
                "set WAKEQ_TOPIC"
            )


def _kind(queue: Queue[Any]) -> str:
    return Kind.TOPIC.value if isinstance(queue, Topic) else Kind.QUEUE.value


def _splitter(format: Format, lines: bool | None, whole: bool) -> Split:
    is_json = format not in (Format.TEXT, Format.BYTES)
    if whole and is_json:
        raise typer.BadParameter("--whole needs --format text; for a JSON array, pass --lines")
    if lines is not None and not is_json:
        raise typer.BadParameter(f"--lines and --array are for JSON, not for --format {format}")

    def split(read: Read, emit: Callable[[list[Any]], None], path: Path) -> None:
        if is_json:
            named_as_lines = path.suffix.lower() in (".jsonl", ".ndjson")
            JsonItems(read, emit).parse(lines=lines, named_as_lines=named_as_lines)
        elif format is Format.BYTES:
            whole_bytes(read, emit)
        elif whole:
            whole_text(read, emit)
        else:
            text_lines(read, emit)

    return split


def _parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(
            f"--at takes an ISO 8601 time such as {_TIME_EXAMPLE}, not {text[:50]!r}"
        ) from None
    if time.utcoffset() is None:
        raise typer.BadParameter(
            f"--at {text[:50]!r} has no offset from UTC: give the time of day and end it with Z "
            f"or an offset, as in {_TIME_EXAMPLE}"
        )
    return time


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
    reader: "_InputReader", error: PublishError | None, queue: Queue[Any], stored: int, skip: int
) -> str | None:
    """What stopped the load, what is stored, and how to go on."""
    so_far = f"Stored {counted(stored, 'item')} in {_kind(queue)} {label(queue)!r}"
    unconfirmed = False
    read_all = reader.ended and not reader.failure
    if isinstance(error, NotAnnounced):
        cause = f"{_no_trigger(error)}. Run `wakeq notify {label(queue)}` once the bus is back"
        if read_all:
            return f"{so_far}, which is all: do not send them again. {cause}"
    elif isinstance(error, InvalidItem):
        cause = f"Item {skip + stored + 1:,} was refused: {error.__cause__}"
    elif error and isinstance(error.__cause__ or error, NoSubscribers):
        cause = (
            f"Topic {queue.name!r} has no subscriber, so its items would be dropped. "
            "Start a subscriber's listener or run `wakeq provision` first"
        )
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
    """Send a trigger, for work that was stored without one.

    For a topic, each of its subscribers gets one.
    """
    queue, settings = named_queue(name), read_settings()
    if not settings.bus:
        raise CommandError("The bus is set to none, so there is nobody to notify: listeners poll")
    if not items:
        require_store(settings.storage)
    existing = shards or _existing_shards(name)
    queues: list[Queue[Any]] = [] if existing else [*subscribers_of(queue.name, settings)]
    if not (queues or items) and existing == 0:  # With --items, the queue need not exist yet.
        raise no_queue(label(queue))
    with Publisher() as publisher:
        for each in queues or [named_queue(name, shards=existing or 1)]:
            try:
                publisher.notify(each, payload_size=items)
            except NotAnnounced as error:
                raise CommandError(_no_trigger(error)) from None
            report(as_json=False, sentence=f"Sent a trigger for queue {label(each)!r}")


def _size_of(path: Path) -> int:
    """Refuses a file that is missing, before anything is stored."""
    if path == _STDIN:
        if sys.__stdin__ is None:
            raise CommandError("Standard input is closed: pipe the items in, or name a file")
        return os.fstat(sys.stdin.fileno()).st_size
    try:
        if path.is_dir():
            raise CommandError(f"Cannot read {path}: it is a folder; name the files in it")
        return path.stat().st_size
    except OSError as error:
        hint = "; items go in a file or on standard input" if str(path)[0] in '{["' else ""
        raise CommandError(f"Cannot read {path}: {error.strerror}{hint}") from None


def _existing_shards(name: str) -> int | None:
    """None if this identity may add messages but not count. Every queue has shard 0."""
    queue = named_queue(name)
    with Admin(bus="none") as admin:
        try:
            return admin.shards(queue, patience=FIRST_ANSWER)
        except ConfigurationError:
            return None


class _InputReader:
    """Reads the files' items on a thread, and gives them in bursts that end when the input pauses.

    Each burst is one `publish_many`, so a failure is reported without waiting for more input.
    """

    def __init__(
        self, paths: list[Path], split: Split, skip: int, update_bar: output.UpdateBar | None
    ) -> None:
        self._paths, self._split, self._to_skip, self._update_bar = paths, split, skip, update_bar
        self._batches: queue.Queue[list[Any] | Exception | None] = queue.Queue(2)
        self._batch: list[Any] = []
        self._bytes_read = self.items_given = 0
        self.ended = self.interrupted = False
        self.failure: Exception | None = None
        threading.Thread(target=self._read_items, name="wakeq-reader", daemon=True).start()

    def bursts(self) -> Iterator[Iterator[Any]]:
        while not (self.ended or self.interrupted):
            if self._fetch():
                yield self._burst()

    def _burst(self) -> Iterator[Any]:
        while True:
            for item in self._batch:
                if self.interrupted:
                    return
                self.items_given += 1
                yield item
            if self._update_bar:
                self._update_bar(completed=self._bytes_read, items=self.items_given)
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
        try:
            for path in self._paths:
                self._read_file(path)
        except Exception as error:
            self._batches.put(error)
        else:
            self._batches.put(None)

    def _read_file(self, path: Path) -> None:
        def read() -> bytes:
            data = file.read(_CHUNK)
            self._bytes_read += len(data)
            return data

        try:
            # Unbuffered, because a thread that waits for input would hold a buffer's lock at exit.
            source = sys.stdin.fileno() if path == _STDIN else path
            with io.FileIO(source, closefd=path != _STDIN) as file:
                self._split(read, self._batches.put, path)
        except OSError as error:
            name = "standard input" if path == _STDIN else path
            raise BadInput(f"Cannot read {name}: {error.strerror}") from None
        except BadInput as error:
            raise BadInput(f"{path}: {error}") if len(self._paths) > 1 else error from None
