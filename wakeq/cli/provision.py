"""`wakeq provision`: creates what a listener needs in Azure, and lists the roles to grant."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer

from listener.app import Listener
from pubsub.connection import Connection
from pubsub.queue import Queue
from pubsub.queue_client import POISON
from pubsub.stores.azure.blobs import CONTAINER
from pubsub.stores.azure.records import TABLE
from pubsub.topics import Subscriber, Topic
from triggers.events import queue_subject
from triggers.servicebus import ServiceBusAddress
from wakeq.cli import output
from wakeq.cli.shared import FIRST_ANSWER, AppSpec, AsJson, CommandError, label, load_app

_SEND, _CONTRIBUTE = "Storage Queue Data Message Sender", "Storage Queue Data Contributor"
_BLOBS, _BUS_SEND = "Storage Blob Data Contributor", "Azure Service Bus Data Sender"
_READ = "Storage Queue Data Reader"
_TABLE_READ, _TABLE_WRITE = "Storage Table Data Reader", "Storage Table Data Contributor"
_BUS_RECEIVE, _BUS_OWN = "Azure Service Bus Data Receiver", "Azure Service Bus Data Owner"


def provision(
    spec: AppSpec,
    subscriptions: Annotated[
        list[str] | None,
        typer.Option(
            "--subscription",
            help="Create this subscription; repeat for each replica.  [default: the listener's]",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print it all, and create nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Create what create=False needs, and print the least roles.

    Run it with rights to manage storage and the bus. It can be run again: it keeps what exists,
    and sets each subscription's filters to the listener's present queues.
    """
    resources = Resources(load_app(spec), subscriptions or [])
    live_in = 0 if dry_run else math.ceil(asyncio.run(resources.create()))
    entities, roles = resources.entities(), resources.roles()
    if as_json:
        facts = {"created": not dry_run, "entities": entities, "roles": roles}
        output.print_json(facts | ({"live_in": live_in} if live_in else {}))
        return
    console = output.console()
    rows = [
        ("bus topics" if kind == "topics" else kind, ", ".join(names))
        for kind, names in entities.items()
        if names
    ]
    console.print(output.table(["Needed" if dry_run else "Ready", "Names"], rows), "")
    grants = [(role.who, role.role, ", ".join(role.on), role.why) for role in roles]
    console.print(output.table(["Identity", "Least role in Azure", "On", "For"], grants))
    if live_in:
        output.say()
        output.say(f"New subscribers are live in {live_in} s. Until then they may miss items")


@dataclass(frozen=True)
class Role:
    who: str
    role: str
    on: list[str]
    why: str


class Resources:
    """A listener's queues, subscribers and other Azure entities, and the roles on them."""

    def __init__(self, app: Listener, subscriptions: list[str]) -> None:
        description = app.describe()
        description.check()
        self._settings = settings = description.read_settings()
        self._inputs = [each.queue for each in description.queues]
        outputs = [each.output for each in description.queues if each.output]
        self._outputs = [each for each in outputs if not isinstance(each, Topic)]
        self._output_topics = [each for each in outputs if isinstance(each, Topic)]
        self._subscribers = [each for each in self._inputs if isinstance(each, Subscriber)]
        if (self._subscribers or self._output_topics) and not settings.records:
            raise CommandError("This app uses topics, which need records: unset WAKEQ_RECORDS")
        observed = app.events.subjects()
        own = {queue_subject(settings.storage.account, queue.name) for queue in self._inputs}
        self._subjects = None if observed is None else observed | own
        self._bus = settings.bus if isinstance(settings.bus, ServiceBusAddress) else None
        if subscriptions and not self._bus:
            raise CommandError("--subscription is for Service Bus, and WAKEQ_BUS names none")
        named = self._bus.subscription if self._bus else None
        self._subscriptions = subscriptions or ([named] if named else [])
        if self._bus and not (settings.create or self._subscriptions):
            raise CommandError(
                "With create=False a listener needs a subscription made for it: "
                "pass subscription= to the Listener, or --subscription here"
            )
        names: list[str | None] = [*self._subscriptions] or [None]
        self._addresses = [replace(self._bus, subscription=n) for n in names] if self._bus else []

    async def create(self) -> float:
        """Gives the seconds until every subscriber is live."""
        live_in = 0.0
        connection = Connection(replace(self._settings, bus=None), Counter())
        try:
            for queue in self._inputs + self._outputs:
                # Creation is retried for a minute, which is too long for a wrong address.
                await connection.queue_client(queue, only_existing=True).count(0, FIRST_ANSWER)
                await connection.queue_client(queue).create(queue.shards - 1)
            for queue in self._inputs:
                await connection.queue_client(queue).create(POISON)
            await connection.blobs.create()
            if connection.records:
                await connection.records.create()
            for each in self._subscribers:
                rows = connection.subscribers(each.topic)
                live_in = max(live_in, await rows.add(each, connection.queue_client(each)))
        finally:
            await connection.close()
        for address in self._addresses:
            await address.provision(self._subjects)
        return live_in

    def entities(self) -> dict[str, list[str]]:
        return {
            "queues": list(dict.fromkeys(self._read_queues() + _shards(self._outputs))),
            "subscribers": list(map(label, self._subscribers)),
            "containers": [CONTAINER],
            "tables": [TABLE] if self._settings.records else [],
            "topics": [self._bus.topic] if self._bus else [],
            "subscriptions": self._subscriptions,
        }

    def roles(self) -> list[Role]:
        """For a publisher with create=False, and for this listener, as declared, and its agent."""
        topic = [f"topic {self._bus.topic}"] if self._bus else []
        container, read = [f"container {CONTAINER}"], self._read_queues()
        table = [f"table {TABLE}"] if self._settings.records else []
        shards = _shards(self._inputs)
        outputs = [name for name in _shards(self._outputs) if name not in read]
        outputs += _subscribers_queues(self._output_topics)
        topics = _subscribers_queues([each.topic for each in self._subscribers])
        direct = _shards([each for each in self._inputs if not isinstance(each, Subscriber)])
        roles = [
            Role("publisher", _SEND, direct + topics, "putting items"),
            Role("publisher", _BLOBS, container, "large items"),
            Role("publisher", _TABLE_WRITE, table, "delays of over 60 s, jobs, topics, keys"),
            Role("publisher", _BUS_SEND, topic, "sending triggers"),
            Role("listener", _CONTRIBUTE, read, "leases, counts, retries, dead letters"),
            Role("listener", _SEND, outputs, "putting outputs"),
            Role("listener", _BLOBS, container, "large items"),
            Role("listener", _TABLE_WRITE, table, "timers, schedules, jobs, keys, limits"),
        ]
        if self._settings.create:
            roles += [
                Role("listener", _BUS_OWN, topic, "making its subscription (create=True)"),
                Role("agent", _CONTRIBUTE, shards, "counts, peeks, making queues (create=True)"),
                Role("agent", _BUS_OWN, topic, "making its subscription (create=True)"),
            ]
        else:
            subscriptions = [f"subscription {name}" for name in self._subscriptions]
            roles += [
                Role("listener", _BUS_RECEIVE, subscriptions, "receiving triggers, on its own one"),
                Role("listener", _BUS_SEND, topic, "triggers for outputs and split packs"),
                Role("agent", _READ, shards, "counts and peeks"),
                Role(
                    "agent",
                    _BUS_RECEIVE,
                    ["its own subscription"] if topic else [],
                    "receiving triggers",
                ),
            ]
        if self._subscribers and self._settings.create:
            roles.append(Role("agent", _TABLE_WRITE, table, "timers, pauses, adding subscribers"))
        else:
            roles.append(Role("agent", _TABLE_READ, table, "timers, schedules, pauses"))
        return [role for role in roles if role.on]

    def _read_queues(self) -> list[str]:
        return _shards(self._inputs) + [queue.poison_name for queue in self._inputs]


def _subscribers_queues(topics: list[Topic[Any]]) -> list[str]:
    """Other services have subscribers too, so one app cannot list them."""
    return list(dict.fromkeys(f"every subscriber's queue of {each.name}" for each in topics))


def _shards(queues: list[Queue[object]]) -> list[str]:
    names = (queue.shard_name(shard) for queue in queues for shard in range(queue.shards))
    return list(dict.fromkeys(names))
