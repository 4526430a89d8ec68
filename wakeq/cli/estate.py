"""The queues, container, topic and subscriptions that a listener needs, and the roles on them."""

from collections import Counter
from dataclasses import dataclass, replace

from listener.app import Listener
from pubsub.connection import Connection
from pubsub.queue import Queue
from pubsub.queue_client import POISON
from pubsub.stores.azure.blobs import CONTAINER
from triggers.events import queue_subject
from triggers.servicebus import ServiceBusAddress
from wakeq.cli.shared import FIRST_ANSWER, Failure

_SEND, _CONTRIBUTE = "Storage Queue Data Message Sender", "Storage Queue Data Contributor"
_BLOBS, _RING = "Storage Blob Data Contributor", "Azure Service Bus Data Sender"
_READ = "Storage Queue Data Reader"
_HEAR, _OWN = "Azure Service Bus Data Receiver", "Azure Service Bus Data Owner"


@dataclass(frozen=True)
class Role:
    who: str
    role: str
    on: list[str]
    why: str


class Estate:
    def __init__(self, app: Listener, subscriptions: list[str]) -> None:
        app.describe().check()
        self._settings = settings = app.describe().read_settings()
        self._inputs = [each.queue for each in app.queues]
        self._outputs = [e.handler.output for e in app.queues if e.handler and e.handler.output]
        observed = app.events.subjects()
        own = {queue_subject(settings.storage.account, queue.name) for queue in self._inputs}
        self._subjects = None if observed is None else observed | own
        self._bus = settings.bus if isinstance(settings.bus, ServiceBusAddress) else None
        if subscriptions and not self._bus:
            raise Failure("--subscription is for Service Bus, and WAKEQ_BUS names none")
        named = self._bus.subscription if self._bus else None
        self._subscriptions = subscriptions or ([named] if named else [])
        if self._bus and not (settings.create or self._subscriptions):
            raise Failure(
                "With create=False a listener needs a subscription made for it: "
                "pass subscription= to the Listener, or --subscription here"
            )
        names: list[str | None] = [*self._subscriptions] or [None]
        self._addresses = [replace(self._bus, subscription=n) for n in names] if self._bus else []

    async def create(self) -> None:
        connection = Connection(replace(self._settings, bus=None), Counter())
        try:
            for queue in self._inputs + self._outputs:
                # Creation is retried for a minute, which is too long for a wrong address.
                await connection.queue_client(queue, only_existing=True).count(0, FIRST_ANSWER)
                await connection.queue_client(queue).create(queue.shards - 1)
            for queue in self._inputs:
                await connection.queue_client(queue).create(POISON)
            await connection.blobs.create()
        finally:
            await connection.close()
        for address in self._addresses:
            await address.provision(self._subjects)

    def entities(self) -> dict[str, list[str]]:
        return {
            "queues": list(dict.fromkeys(self._read_queues() + _shards(self._outputs))),
            "containers": [CONTAINER],
            "topics": [self._bus.topic] if self._bus else [],
            "subscriptions": self._subscriptions,
        }

    def roles(self) -> list[Role]:
        """For a publisher with create=False, and for this listener, as declared, and its agent."""
        topic = [f"topic {self._bus.topic}"] if self._bus else []
        container, read = [f"container {CONTAINER}"], self._read_queues()
        shards = _shards(self._inputs)
        outputs = [name for name in _shards(self._outputs) if name not in read]
        roles = [
            Role("publisher", _SEND, shards, "putting items"),
            Role("publisher", _BLOBS, container, "large items"),
            Role("publisher", _RING, topic, "sending triggers"),
            Role("listener", _CONTRIBUTE, read, "leases, counts, retries, dead letters"),
            Role("listener", _SEND, outputs, "putting outputs"),
            Role("listener", _BLOBS, container, "large items"),
        ]
        if self._settings.create:
            roles += [
                Role("listener", _OWN, topic, "making its subscription (create=True)"),
                Role("agent", _CONTRIBUTE, shards, "counts, peeks, making queues (create=True)"),
                Role("agent", _OWN, topic, "making its subscription (create=True)"),
            ]
        else:
            subscriptions = [f"subscription {name}" for name in self._subscriptions]
            roles += [
                Role("listener", _HEAR, subscriptions, "receiving triggers, on its own one"),
                Role("listener", _RING, topic, "triggers for outputs and split packs"),
                Role("agent", _READ, shards, "counts and peeks"),
                Role(
                    "agent", _HEAR, ["its own subscription"] if topic else [], "receiving triggers"
                ),
            ]
        return [role for role in roles if role.on]

    def _read_queues(self) -> list[str]:
        return _shards(self._inputs) + [queue.poison_name for queue in self._inputs]


def _shards(queues: list[Queue[object]]) -> list[str]:
    names = (queue.shard_name(shard) for queue in queues for shard in range(queue.shards))
    return list(dict.fromkeys(names))
