"""`wakeq topics` and `wakeq topics remove`, and how other commands tell a topic from a queue."""

import asyncio
from collections import Counter
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from pubsub import Admin, Queue
from pubsub.admin import SubscriberState
from pubsub.connection import Connection
from pubsub.settings import Settings, read_settings
from pubsub.topics import LIVE_AFTER, Subscriber, Topic
from triggers import ConfigurationError
from triggers._runtime.text import counted
from wakeq.cli import output
from wakeq.cli.shared import (
    FIRST_ANSWER,
    AsJson,
    CommandError,
    Yes,
    confirm,
    label,
    named_queue,
    no_queue,
    report,
    require_store,
    with_settings,
)

topics = typer.Typer()


@topics.callback(invoke_without_command=True)
@with_settings
def list_subscribers(context: typer.Context, as_json: AsJson = False) -> None:
    """List topics' subscribers and their depths, or remove one.

    Other commands take a subscriber as TOPIC/SUBSCRIBER, wherever they take a queue.
    """
    if context.invoked_subcommand:
        return
    with _admin() as admin:
        states = [state for topic in admin.topics() for state in admin.subscribers(topic)]
    if as_json:
        output.print_json(list(map(_fields, states)))
    elif states:
        headings = ["Subscriber", "State", ">~Items", ">Scheduled", ">Dead", "Queue"]
        output.console().print(output.table(headings, map(_cells, states)))
    else:
        output.say("No topic has a subscriber. A listener, its agent or `wakeq provision` adds one")


@topics.command()
@with_settings
def remove(
    name: Annotated[str, typer.Argument(metavar="TOPIC/SUBSCRIBER", help="As in orders/billing.")],
    purge: Annotated[
        bool, typer.Option("--purge", help="Delete its items and dead letters too.")
    ] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Stop a subscriber from collecting its topic's items.

    Stop its service first: a listener or an agent that starts for it adds it again.
    """
    subscriber = named_queue(name)
    if not isinstance(subscriber, Subscriber):
        raise typer.BadParameter("name a topic and its subscriber, as in orders/billing")
    name = label(subscriber)
    with _admin(needs_bus=purge) as admin:  # A purge cancels jobs.
        depth = admin.depth(subscriber)
        held = f"{counted(depth.items, 'item')} and {counted(depth.dead_letters, 'dead letter')}"
        outcome = "be deleted" if purge else "stay in its queue"
        confirm(f"Remove subscriber {name!r}? Its {held} will {outcome}.", yes)
        if not admin.remove_subscriber(subscriber) and not (purge and admin.shards(subscriber)):
            raise no_queue(name)
        if purge:
            typer.echo(f"Waiting {LIVE_AFTER:g} s, until every publisher knows", err=True)
            admin.remove_subscriber(subscriber, purge=True)
    rest = "and deleted what it held" if purge else "and kept what it holds"
    report(as_json, f"Removed subscriber {name!r}, {rest}", subscriber=name, purged=purge)


def subscribers_of(name: str, settings: Settings) -> list[Subscriber[Any]]:
    """Empty if no topic has this name, or if this process may not read records."""

    async def read() -> list[Subscriber[Any]]:
        connection = Connection(replace(settings, bus=None, create=False), Counter())
        try:
            return [row.subscriber for row in await connection.subscribers(Topic(name)).rows()]
        except ConfigurationError:
            return []
        finally:
            await connection.close()

    return asyncio.run(read())


def refuse_topic_name(queue: Queue[Any], settings: Settings) -> None:
    """For a queue that storage lacks, in case its name is a topic's."""
    if names := ", ".join(map(label, subscribers_of(queue.name, settings))):
        raise CommandError(
            f"{queue.name!r} is a topic, which holds no items. Name one of its subscribers: {names}"
        )


def _admin(*, needs_bus: bool = False) -> Admin:
    require_store(read_settings(bus="none").storage)
    admin = Admin(bus=None if needs_bus else "none")
    admin.shards(named_queue("wakeq"), patience=FIRST_ANSWER)  # A wrong address fails here, soon.
    return admin


def _fields(state: SubscriberState) -> dict[str, object]:
    names = {"topic": state.queue.topic.name, "subscriber": state.name, "queue": state.queue.name}
    return {**names, "live": state.live, **asdict(state.depth)}


def _cells(state: SubscriberState) -> list[str | int]:
    depth = state.depth
    status = ("live" if state.live else "being added") + (", paused" if depth.paused else "")
    figures = depth.items, depth.scheduled, depth.dead_letters
    return [label(state.queue), status, *figures, state.queue.name]
