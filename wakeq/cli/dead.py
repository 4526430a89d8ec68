"""`wakeq dead list`, `show`, `redrive` and `purge`."""

import os
from typing import Annotated, Any

import typer

from pubsub import Admin, DeadLetter, InvalidItem, Queue
from pubsub.codec import RawJson
from pubsub.settings import Options
from triggers._runtime.text import counted, describe
from wakeq.cli import output
from wakeq.cli.json_items import check_json
from wakeq.cli.queues import existing_queue
from wakeq.cli.shared import (
    AsJson,
    CommandError,
    QueueName,
    Yes,
    confirm,
    label,
    load_app,
    named_queue,
    report,
    with_settings,
)

dead = typer.Typer(help="List, show, redrive or purge dead letters.")

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="The items' ids.")]
Every = Annotated[bool, typer.Option("--all", help="Every dead letter of the queue.")]
Reason = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only those whose reason holds this text.")
]
OlderThan = Annotated[
    int | None,
    typer.Option(min=0, max=10**9, metavar="SECONDS", help="Only those dead for this long."),
]


@dead.command("list")
@with_settings
def list_letters(
    name: QueueName,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="The most to list.")] = 100,
    every: Every = False,
    reason: Reason = None,
    older_than: OlderThan = None,
    as_json: AsJson = False,
) -> None:
    """List a queue's dead letters, and why each died."""
    filtered = _is_filtered(reason, older_than)
    with existing_queue(name) as (admin, queue):
        most = None if every else limit + 1
        letters = admin.dead_letters(queue, reason=reason, older_than=older_than, limit=most)
        if not filtered and (every or len(letters) <= limit):
            _warn_of_hidden(admin, queue, len(letters))
    shown = letters if every else letters[:limit]
    if as_json:
        output.print_json(list(map(_fields, shown)))
    elif shown:
        rows = [(each.id, each.attempts, output.when(each.died_at), each.reason) for each in shown]
        headings = ["Id", ">Attempts", "Died", "Reason"]
        output.console().print(output.item_table(headings, rows, [each.headers for each in shown]))
    else:
        output.say(f"Queue {label(queue)!r} has no {'such ' if filtered else ''}dead letters")
    if len(letters) > len(shown):
        typer.echo(f"These are the first {limit:,}; --all lists the rest too", err=True)


@dead.command()
@with_settings
def show(name: QueueName, ids: Ids = None, every: Every = False, as_json: AsJson = False) -> None:
    """Show dead letters in full, with their items."""
    if bool(ids) == every:
        raise typer.BadParameter("give either some ids or --all")
    with existing_queue(name) as (admin, queue):
        # Only a search by id loads large items from their blobs.
        letters = _find(admin, queue, ids or [each.id for each in admin.dead_letters(queue)])
        if every:
            _warn_of_hidden(admin, queue, len(letters))
    if as_json:
        output.print_json([_fields(letter) | _failure_fields(letter) for letter in letters])
        return
    if not letters:
        output.say(f"Queue {label(queue)!r} has no dead letters")
    for letter in letters:
        output.say(f"id:       {letter.id}")
        output.say(f"attempts: {letter.attempts}")
        output.say(f"enqueued: {output.when(letter.enqueued_at)}")
        output.say(f"died:     {output.when(letter.died_at)}")
        output.say(f"reason:   {letter.reason}")
        if letter.headers:
            output.say(f"headers:  {output.headers_text(letter.headers)}")
        missing = letter.blob and not letter.body and f"(its blob {letter.blob} is gone)"
        output.say(f"item:     {missing or output.text_of(letter.body)}")
        _print_failure(letter)
        output.say()


@dead.command()
@with_settings
def redrive(
    name: QueueName,
    ids: Ids = None,
    every: Every = False,
    reason: Reason = None,
    older_than: OlderThan = None,
    item: Annotated[
        str | None, typer.Option(metavar="JSON", help="Replace the item of one dead letter.")
    ] = None,
    spec: Annotated[
        str | None,
        typer.Option("--app", metavar="MODULE:APP", help="Check --item by this listener's type."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Queue dead letters again, with their ids and fresh attempts."""
    filtered = _is_filtered(reason, older_than)
    _check_choice(ids, every, filtered)
    if item is not None and len(ids or ()) != 1:
        raise typer.BadParameter("--item replaces one dead letter's item, so give exactly one id")
    declared, options = _declared_queue(name, spec) if spec else (None, None)
    with existing_queue(name, needs_bus=True, options=options) as (admin, stored):
        queue = declared or stored
        edit = {} if item is None else {"item": _parse_item(item, declared)}
        if ids:
            _find(admin, queue, ids)
        try:
            moved = admin.redrive(queue, ids or None, reason=reason, older_than=older_than, **edit)
        except InvalidItem as error:
            raise CommandError(f"{error}. Nothing was changed") from None
        if not (ids or filtered):
            _warn_of_hidden(admin, queue, 0)
    sentence = f"Redrove {counted(moved, 'dead letter')} to queue {label(queue)!r}"
    report(as_json, sentence, queue=queue.name, redriven=moved)


@dead.command()
@with_settings
def purge(
    name: QueueName,
    ids: Ids = None,
    every: Every = False,
    reason: Reason = None,
    older_than: OlderThan = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete dead letters for good."""
    filtered = _is_filtered(reason, older_than)
    _check_choice(ids, every, filtered)
    with existing_queue(name) as (admin, queue):
        which = "every dead letter"
        if ids:
            which = counted(len(_find(admin, queue, ids)), "dead letter")
        if filtered and not yes:
            found = admin.dead_letters(queue, ids or None, reason=reason, older_than=older_than)
            which = counted(len(found), "dead letter")
        confirm(f"Delete {which} of queue {label(queue)!r}?", yes)
        deleted = admin.purge_dead(queue, ids or None, reason=reason, older_than=older_than)
        if not (ids or filtered):
            _warn_of_hidden(admin, queue, 0)
    sentence = f"Deleted {counted(deleted, 'dead letter')} of queue {label(queue)!r}"
    report(as_json, sentence, queue=queue.name, deleted=deleted)


def _is_filtered(reason: str | None, older_than: int | None) -> bool:
    if reason == "":  # As from a shell variable that is not set.
        raise typer.BadParameter("--reason is empty, and would select every dead letter")
    return reason is not None or older_than is not None


def _check_choice(ids: list[str] | None, every: bool, filtered: bool) -> None:
    if (ids and every) or not (ids or every or filtered):
        raise typer.BadParameter("give either some ids or --all, or --reason or --older-than")


def _declared_queue(name: str, spec: str) -> tuple[Queue[Any], Options]:
    wanted, app = named_queue(name), load_app(spec).describe()
    for each in app.queues:
        if each.queue.name == wanted.name:
            return each.queue, app.arguments
    names = ", ".join(label(each.queue) for each in app.queues) or "none"
    raise CommandError(f"{spec} has no handler for queue {label(wanted)!r}. Its queues: {names}")


def _parse_item(text: str, declared: Queue[Any] | None) -> object:
    """As the app's type, or else as JSON that is stored the way it is written."""
    data = os.fsencode(text)
    try:
        check_json(data)
    except ValueError as error:
        raise typer.BadParameter(f"--item is not JSON that a listener can read: {error}") from None
    data = data.translate(None, b"\r\n").strip()
    if declared is None:
        return RawJson(data)
    item_type: Any = declared.item_type
    try:
        # The queue's own codec may not read JSON.
        return Queue(declared.name, item_type).codec.decode(data)
    except (TypeError, ValueError) as error:
        raise CommandError(
            f"--item does not fit queue {label(declared)!r}: {describe(error)}. Nothing was changed"
        ) from None


def _print_failure(letter: DeadLetter) -> None:
    """Its lines are indented, so that none can pass for another field or letter."""
    if letter.host:
        output.say(f"where:    {letter.host}, process {letter.pid}")
    if len(letter.history) > 1:
        output.say("history:")
        for attempt in letter.history:
            output.say(f"    {output.when(attempt.at)}  {attempt.reason}")
    if letter.traceback:
        output.say("traceback:")
        for line in letter.traceback.rstrip("\n").split("\n"):
            output.say(f"    {line}")


def _failure_fields(letter: DeadLetter) -> dict[str, object]:
    history = [attempt._asdict() for attempt in letter.history]
    return {
        "host": letter.host,
        "pid": letter.pid,
        "history": history,
        "traceback": letter.traceback,
    }


def _find(admin: Admin, queue: Queue[Any], ids: list[str]) -> list[DeadLetter]:
    letters = admin.dead_letters(queue, ids)
    if missing := set(ids) - {letter.id for letter in letters}:
        names = ", ".join(map(repr, sorted(missing)[:5]))
        raise CommandError(
            f"Queue {label(queue)!r} has no dead letter {names}; nothing was changed"
        )
    return letters


def _warn_of_hidden(admin: Admin, queue: Queue[Any], expected: int) -> None:
    """Letters that another reader has leased cannot be seen, but they are counted."""
    if (missed := admin.depth(queue).dead_letters - expected) > 0:
        typer.echo(
            f"Storage counts {counted(missed, 'more dead letter')}: they are new, or hidden while "
            "another command or a listener reads them. Try again in two minutes",
            err=True,
        )


def _fields(letter: DeadLetter) -> dict[str, object]:
    names = ("id", "reason", "attempts", "enqueued_at", "died_at")
    return (
        {name: getattr(letter, name) for name in names}
        | output.header_fields(letter.headers)
        | output.body_fields(letter.body, letter.blob)
    )
