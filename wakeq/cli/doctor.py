"""`wakeq doctor`: checks settings and rights, with the requests that wakeq itself makes."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.text import Text

from pubsub import AsyncPublisher, wire
from pubsub.connection import Connection
from pubsub.settings import Options, read_settings
from pubsub.stores.base import WITHOUT_RECORDS, Write
from pubsub.stores.embedded import FolderStorage
from pubsub.topics import Subscriber, Topic, list_topics
from triggers import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, Unavailable, WakeqError
from triggers._runtime.clock import monotonic
from triggers._runtime.text import counted, printable
from triggers.channel import Channel
from triggers.observers import ObserverSet
from triggers.router import TriggerRouter
from triggers.servicebus import ServiceBusAddress
from wakeq._import_names import NameTaken, check_import_names
from wakeq.cli import output
from wakeq.cli.shared import AsJson, label, load_app, named_queue

if TYPE_CHECKING:
    from listener.description import QueueDescription

_TIMEOUT = 30
_LINK_ATTEMPTS = 4
_MOST_NAMED = 10
_BODY = b'{"from":"wakeq doctor"}'
_STORAGE_FIX = "Check the address in WAKEQ_STORAGE, and that this machine can reach it."
_TABLE_FIX = (
    "Check that this machine can reach the account's table endpoint, which has a private endpoint "
    f"of its own. {WITHOUT_RECORDS}"
)
_BUS_FIX = (
    "Check the address in WAKEQ_BUS, and that this machine can reach it; "
    "where port 5671 is closed, pass websockets=True."
)


def doctor(
    spec: Annotated[
        str | None,
        typer.Argument(metavar="MODULE:APP", help="Use the settings in this listener's code."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check settings and rights, and name each failure's fix.

    It sends a real item and its trigger through a scratch queue, and then deletes that queue.
    """
    console, colours = output.console(), {"ok": "green", "failed": "red", "skipped": "yellow"}

    def print_finding(finding: Finding) -> None:
        if not as_json:
            outcome = Text(f"{finding.outcome:8}", colours[finding.outcome])
            detail = printable(finding.detail)
            console.print(Text.assemble(outcome, f"{finding.check:12}{detail}"), soft_wrap=True)

    app = load_app(spec).describe() if spec else None
    checks = Doctor(app.arguments if app else {}, app.queues if app else (), print_finding)
    asyncio.run(checks.run())
    healthy = all(finding.outcome != "failed" for finding in checks.findings)
    if as_json:
        output.print_json({"ok": healthy, "checks": checks.findings})
    raise typer.Exit(0 if healthy else 1)


@dataclass(frozen=True)
class Finding:
    check: str
    outcome: Literal["ok", "failed", "skipped"]
    detail: str


class Doctor:
    def __init__(
        self,
        options: Options,
        declared: Sequence["QueueDescription"],
        on_finding: Callable[[Finding], None],
    ) -> None:
        self._options, self._declared, self._on_finding = options.copy(), declared, on_finding
        self._options["create"] = True
        self._queue = named_queue(f"wakeq-doctor-{os.urandom(6).hex()}")
        self._events: asyncio.Queue[object] = asyncio.Queue()
        self._queue_exists = False
        self.findings: list[Finding] = []

    async def run(self) -> None:
        await self._check("imports", self._imports)
        if not await self._check("settings", self._connect):
            return
        try:
            storage_works = await self._check("queues", self._queues, _STORAGE_FIX)
            await self._check("blobs", self._blobs, _STORAGE_FIX, "" if storage_works else "queues")
            records_work = await self._check(
                "records", self._records, _TABLE_FIX, "" if storage_works else "queues"
            )
            await self._check(
                "subscribers", self._subscribers, _TABLE_FIX, "" if records_work else "records"
            )
            bus_works = True
            if channel := self._connection.channel:
                subscribed = await self._check("subscribe", self._subscribe, _BUS_FIX)
                sent = await self._check("send", lambda: self._send(channel), _BUS_FIX)
                bus_works = subscribed and sent
                if isinstance(bus := self._connection.settings.bus, ServiceBusAddress):
                    # Unread subscriptions can be the reason why either of those failed.
                    needs = "" if subscribed or sent else "the bus"
                    await self._check("topic", lambda: self._topic(bus), _BUS_FIX, needs)
            needs = "queues" if not storage_works else "" if bus_works else "the bus"
            await self._check("round trip", self._round_trip, _BUS_FIX, needs)
        finally:
            await self._router.close()
            if self._queue_exists:
                await self._check("clean-up", self._drop, _STORAGE_FIX)
            await self._connection.close()

    async def _check(
        self, name: str, step: Callable[[], Awaitable[str]], fix: str = "", needs: str = ""
    ) -> bool:
        """`fix` is the advice if there is no answer. `needs` names a check that has failed."""
        finding = Finding(name, "skipped", f"needs {needs}")
        try:
            if not needs:
                finding = Finding(name, "ok", await asyncio.wait_for(step(), _TIMEOUT))
        except (TimeoutError, Unavailable) as error:
            problem = str(error).rstrip(".") or f"No answer in {_TIMEOUT} s"
            finding = Finding(name, "failed", f"{problem}. {fix}")
        except (WakeqError, NameTaken, OSError) as error:
            finding = Finding(name, "failed", str(error))
        self.findings.append(finding)
        self._on_finding(finding)
        return finding.outcome == "ok"

    async def _imports(self) -> str:
        check_import_names([os.getcwd()])
        return "nothing in this folder hides listener, pubsub or triggers"

    async def _connect(self) -> str:
        settings = read_settings(**self._options)
        self._connection = Connection(settings, Counter())
        self._router = TriggerRouter(self._connection.bus, ObserverSet(), self._events.put_nowait)
        storage, bus = settings.storage, settings.bus
        where = f"the account {storage.account}"
        if isinstance(storage, FolderStorage):
            where = f"the folder {storage.folder}"
        if isinstance(bus, ServiceBusAddress):
            return f"{where}, and the topic {bus.topic} at {bus.host}"
        return f"{where}, and {'the local bus' if bus else 'no bus: listeners poll'}"

    async def _queues(self) -> str:
        store, name = self._connection.store, self._queue.name
        await store.create(name)
        self._queue_exists = True
        await store.put(name, _BODY.decode())
        await store.count(name)
        await store.peek(name, 1)
        for message in await store.lease(name, 1, _TIMEOUT):
            receipt = await store.update(name, message.id, message.receipt, _TIMEOUT)
            await store.delete(name, message.id, receipt)
        return "can create, put, count, peek, lease, update and delete"

    async def _blobs(self) -> str:
        blobs, name = self._connection.blobs, f"{self._queue.name}/{os.urandom(16).hex()}"
        await blobs.put(name, _BODY)
        try:
            await blobs.get(name)
        finally:
            await blobs.delete(name)
        return "can put, get and delete large items"

    async def _records(self) -> str:
        if not (records := self._connection.records):
            return "turned off: waits stay in the queue, and there are no schedules or pauses"
        partition = f"doctor:{self._queue.name}"
        await records.commit(partition, [Write("check", _BODY)])
        try:
            await records.scan(partition, limit=1)
        finally:
            await records.commit(partition, [Write("check", None)])
        return "can write, read and delete records, such as timers and jobs"

    async def _subscribers(self) -> str:
        connection = self._connection
        own = [each.queue for each in self._declared if isinstance(each.queue, Subscriber)]
        outputs = [each.output for each in self._declared if isinstance(each.output, Topic)]
        if not (connection.records or own or outputs):
            return "there are no topics without records"
        topics = await list_topics(connection.require_records("A topic"))
        stored = [row.subscriber for t in topics for row in await connection.subscribers(t).rows()]
        for subscriber in stored:
            if not await connection.queue_client(subscriber, only_existing=True).search(0):
                raise WakeqError(
                    f"The queue of subscriber {label(subscriber)!r} is gone, so a publisher with "
                    "create=False fails. Run `wakeq provision` for its app, or "
                    f"`wakeq topics remove {label(subscriber)}`"
                )
        subscribed = {each.topic.name for each in stored + own}
        for topic in outputs:
            if topic.name not in subscribed and not topic.allow_no_subscribers:
                raise WakeqError(
                    f"Topic {topic.name!r} has no subscriber, so this app's outputs would wait. "
                    "Start a subscriber's listener, or run `wakeq provision` for its app"
                )
        found = f"{counted(len(stored), 'subscriber')} of topics"
        if absent := sorted(set(map(label, own)) - set(map(label, stored))):
            found += f"; {', '.join(absent)} will collect nothing until this app has first run"
        return found

    async def _subscribe(self) -> str:
        account = self._connection.settings.storage.account
        self._router.route(account, self._queue.name, self._events.put_nowait)
        self._router.start()
        await self._wait_for(LinkUp)
        return "the link is up"

    async def _send(self, channel: Channel) -> str:
        trigger = CloudQueueWorkDetectedTriggerEvent(
            storage_account="wakeq-doctor", queue_name=self._queue.name
        )
        await channel.send(trigger, attempts=2)
        return "the bus accepts triggers"

    async def _topic(self, bus: ServiceBusAddress) -> str:
        if not (unread := await bus.unread_subscriptions()):
            return "no subscription holds triggers that nobody reads"
        fullest = sorted(unread, key=lambda each: each[1], reverse=True)[:_MOST_NAMED]
        names = ", ".join(f"{name} ({waiting:,} waiting)" for name, waiting in fullest)
        raise WakeqError(
            f"Nobody reads {counted(len(unread), 'subscription')}: {names}"
            f"{' and others' if len(unread) > len(fullest) else ''}. Unread triggers can fill the "
            "topic, which then refuses new ones. Start the process that each is for, or delete it: "
            "az servicebus topic subscription delete --resource-group GROUP "
            f"--namespace-name {bus.host.partition('.')[0]} --topic-name {bus.topic} --name NAME"
        )

    async def _round_trip(self) -> str:
        connection, began = self._connection, monotonic()
        await AsyncPublisher.borrowing(connection).publish(self._queue, _BODY)
        if connection.channel:
            await self._wait_for(CloudQueueWorkDetectedTriggerEvent)
        messages = await connection.store.lease(self._queue.name, 1, _TIMEOUT)
        if [wire.decode(message).bodies for message in messages] != [[_BODY]]:
            raise WakeqError("The item did not come back; check what else reads this account")
        path = "published, triggered and read" if connection.channel else "published and read"
        return f"an item was {path} in {(monotonic() - began) * 1000:.0f} ms"

    async def _drop(self) -> str:
        await self._connection.store.drop(self._queue.name)
        return f"deleted the scratch queue {self._queue.name}"

    async def _wait_for(self, wanted: type) -> None:
        failures = 0
        while not isinstance(event := await self._events.get(), wanted):
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, LinkDown) and (failures := failures + 1) == _LINK_ATTEMPTS:
                raise Unavailable(event.reason)
