"""`wakeq dead list`, `show`, `redrive` and `purge`."""

from typing import Annotated, Any

import typer

from pubsub import Admin, DeadLetter, Queue
from wakeq.cli import output
from wakeq.cli.queues import existing_queue
from wakeq.cli.shared import (
    AsJson,
    CommandError,
    QueueName,
    Yes,
    confirm,
    counted,
    label,
    report,
    with_settings,
)

dead = typer.Typer(help="List, show, redrive or purge dead letters.")

Ids = Annotated[list[str] | None, typer.Argument(metavar="ID", help="The items' ids.")]
Every = Annotated[bool, typer.Option("--all", help="Every dead letter of the queue.")]


@dead.command("list")
@with_settings
def list_letters(
    name: QueueName,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="The most to list.")] = 100,
    every: Every = False,
    as_json: AsJson = False,
) -> None:
    """List a queue's dead letters, and why each died."""
    with existing_queue(name) as (admin, queue):
        letters = admin.dead_letters(queue, limit=None if every else limit + 1)
        if every or len(letters) <= limit:
            _warn_of_hidden(admin, queue, len(letters))
    shown = letters if every else letters[:limit]
    if as_json:
        output.print_json(list(map(_fields, shown)))
    elif shown:
        rows = [(each.id, each.attempts, output.when(each.died_at), each.reason) for each in shown]
        headings = ["Id", ">Attempts", "Died", "Reason"]
        output.console().print(output.item_table(headings, rows, [each.headers for each in shown]))
    else:
        output.say(f"Queue {label(queue)!r} has no dead letters")
    if len(letters) > len(shown):
        typer.echo(f"These are the first {limit:,}; --all lists the rest too", err=True)


@dead.command()
@with_settings
def show(name: QueueName, ids: Ids = None, every: Every = False, as_json: AsJson = False) -> None:
    """Show dead letters in full, with their items."""
    chosen = _chosen(ids, every)
    with existing_queue(name) as (admin, queue):
        # Only a search by id loads large items from their blobs.
        letters = _find(admin, queue, chosen or [each.id for each in admin.dead_letters(queue)])
        if every:
            _warn_of_hidden(admin, queue, len(letters))
    if as_json:
        output.print_json(list(map(_fields, letters)))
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
        output.say()


@dead.command()
@with_settings
def redrive(
    name: QueueName, ids: Ids = None, every: Every = False, as_json: AsJson = False
) -> None:
    """Queue dead letters again, with their ids and fresh attempts."""
    chosen = _chosen(ids, every)
    with existing_queue(name, needs_bus=True) as (admin, queue):
        if chosen:
            _find(admin, queue, chosen)
        moved = admin.redrive(queue, chosen)
        if every:
            _warn_of_hidden(admin, queue, 0)
    sentence = f"Redrove {counted(moved, 'dead letter')} to queue {label(queue)!r}"
    report(as_json, sentence, queue=queue.name, redriven=moved)


@dead.command()
@with_settings
def purge(
    name: QueueName,
    ids: Ids = None,
    every: Every = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete dead letters for good."""
    chosen = _chosen(ids, every)
    with existing_queue(name) as (admin, queue):
        which = "every dead letter"
        if chosen:
            which = counted(len(_find(admin, queue, chosen)), "dead letter")
        confirm(f"Delete {which} of queue {label(queue)!r}?", yes)
        deleted = admin.purge_dead(queue, chosen)
        if every:
            _warn_of_hidden(admin, queue, 0)
    sentence = f"Deleted {counted(deleted, 'dead letter')} of queue {label(queue)!r}"
    report(as_json, sentence, queue=queue.name, deleted=deleted)


def _chosen(ids: list[str] | None, every: bool) -> list[str] | None:
    if bool(ids) == every:
        raise typer.BadParameter("give either some ids or --all")
    return ids or None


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
