"""One event loop's connections to storage and the bus, and all that is under way on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from pubsub.keys import Keys, KeyWriter
from pubsub.pacer import Pacer
from pubsub.packing import EncodedPack, fit
from pubsub.queue import Queue, require_queue
from pubsub.queue_client import OnMissing, QueueClient
from pubsub.records import RecordClient
from pubsub.sender import NOW, Destination, Due, InQueue, Outage, Sender, SendTasks
from pubsub.settings import Settings
from pubsub.stores.base import MAX_VISIBILITY, LocalQueueStore
from pubsub.timers import LONGEST_WAIT_IN_QUEUE, StateChanges, Timers, TimerWriter
from pubsub.topics import Subscribers, Topic, TopicSender, refuse_topic
from pubsub.wire import Pack
from triggers._runtime.clock import monotonic, wall_time
from triggers._runtime.tasks import Tasks
from triggers.channel import Channel
from triggers.errors import ConfigurationError


class Connection:
    def __init__(self, settings: Settings, requests: Counter[str]) -> None:
        self.settings = settings
        self.requests = requests
        """Storage requests made, by queue."""
        self.store, self.blobs = settings.storage.connect(create=settings.create)
        self._is_local = isinstance(self.store, LocalQueueStore)
        self.records = RecordClient(settings, requests) if settings.records else None
        """None if records are turned off."""
        self.bus = settings.bus.connect() if settings.bus else None
        self.channel = Channel(self.bus) if self.bus else None
        self._send_tasks, self._outage = SendTasks(), Outage()
        self._opening = Tasks()
        self._senders: dict[tuple[object, ...], Sender] = {}
        self._subscribers: dict[str, Subscribers] = {}
        self._max_senders = 64
        self._pacers: defaultdict[tuple[str, int], Pacer] = defaultdict(Pacer)

    def open_early(self) -> None:
        """Start to open the bus link, so that the first trigger does not wait for it."""
        if self.channel:
            self._opening.spawn(self.channel.open())

    def queue_client(self, queue: Queue[Any], *, only_existing: bool = False) -> QueueClient:
        """With `only_existing`, a missing queue is not created, and reads as empty."""
        require_queue(queue)
        refuse_topic(queue, "be listened to, looked into or managed")
        missing: OnMissing = "create" if self.settings.create else "raise"
        missing = "empty" if only_existing else missing
        return QueueClient(queue, self.store, self.blobs, missing, self.requests, self._pacers)

    def require_records(self, feature: str) -> RecordClient:
        """`feature` starts the error's sentence, as in "Pausing a queue"."""
        if self.records is None:
            raise ConfigurationError(
                f"{feature} needs records, which are turned off. "
                "Remove WAKEQ_RECORDS=none or records=False."
            )
        return self.records

    def timers(self, queue: Queue[Any], feature: str = "A timer") -> Timers:
        """The queue's timers, schedule and paused flag. Refuses `feature` if records are off."""
        records, client = self.require_records(feature), self.queue_client(queue)
        changes = self._sender(queue, "changes", lambda: StateChanges(client))
        return Timers(records, client, self.sender(queue), changes)

    def keys(self, queue: Queue[Any]) -> Keys:
        """The rows of the queue's keys. Refuses if records are off."""
        records = self.require_records(f"The key= of queue {queue.name!r}")
        return Keys(records, self.queue_client(queue))

    def subscribers(self, topic: Topic[Any]) -> Subscribers:
        """The topic's rows. Refuses the topic if records are off."""
        if topic.name not in self._subscribers:
            records = self.require_records(f"Topic {topic.name!r}")
            self._subscribers[topic.name] = Subscribers(records, topic.name, self._send_tasks)
        return self._subscribers[topic.name]

    def is_timer(self, wait: float) -> bool:
        """Whether a wait of so many seconds leaves the queue and becomes a timer."""
        return wait > LONGEST_WAIT_IN_QUEUE and self.records is not None

    def sender(self, queue: Queue[Any], delay: int = 0) -> Sender:
        """The sender for items with this delay. All of a queue's timers share one."""
        if isinstance(queue, Topic):
            kind = "timers" if self.is_timer(delay) else delay
            return self._topic_sender(queue, kind, lambda one: self.sender(one, delay))
        if queue.key:
            self.require_records(f"The key= of queue {queue.name!r}")
            if not delay:  # A delayed item joins its key when it is due.
                kind = f"keys by {id(queue.key)}"
                return self._sender(queue, kind, lambda: KeyWriter(self.keys(queue)))
        if (records := self.records) and self.is_timer(delay):
            return self._sender(
                queue, "timers", lambda: TimerWriter(records, self.queue_client(queue))
            )
        if delay > MAX_VISIBILITY:
            raise ValueError(
                f"delay may be at most 7 days while records are turned off, not {delay:,} seconds. "
                "For longer waits, remove WAKEQ_RECORDS=none or records=False"
            )
        return self._sender(queue, delay, lambda: InQueue(self.queue_client(queue), delay))

    def local_sender(self, queue: Queue[Any]) -> Sender | None:
        """The sender whose `put_blocking` serves this queue, if it exists yet. For any thread."""
        if not self._is_local or queue.key or queue.format != "wakeq" or isinstance(queue, Topic):
            return None
        return self._senders.get((queue.name, queue.shards, queue.format, 0))

    def stream_sender(self, queue: Queue[Any], due: Due) -> Sender:
        """Like `sender`, for items that come over time: the wait for a set time gets shorter."""
        sender = self.sender(queue, due.delay)
        if due.at is None or self.is_timer(due.delay):
            return sender
        until = monotonic() + due.delay
        kind = f"until {until}"

        def sender_for(one: Queue[Any]) -> Sender:
            return self._sender(
                one, kind, lambda: InQueue(self.queue_client(one), due.delay, until)
            )

        if isinstance(queue, Topic):
            return self._topic_sender(queue, kind, sender_for)
        return sender_for(queue)

    async def now(self) -> float:
        """The store's time. Only records reveal it, so without them it is this machine's."""
        return await self.records.now() if self.records else wall_time()

    async def due_at(self, at: datetime) -> Due:
        wait = at.timestamp() - await self.now()
        return Due(math.ceil(wait), at.timestamp()) if wait > 0 else NOW

    async def put_back(
        self, queue: Queue[Any], pack: Pack, wait: float, text: str | None = None
    ) -> None:
        """Store a copy of a leased pack, with all its counters, to run after `wait` seconds.

        With `text`, such as a bare message's, the copy is that text. This waits through any outage
        of the bus, and once it returns the original may be deleted.
        """
        due = Due(math.ceil(wait))
        pack = replace(pack, reads=0)  # It counts the reads of one message, and the copy is new.
        packs = fit(pack) if text is None else [EncodedPack(pack, text)]
        await self.sender(queue, due.delay).resend(packs, due)

    def _sender(
        self, queue: Queue[Any], kind: int | str, destination: Callable[[], Destination]
    ) -> Sender:
        require_queue(queue)
        key = queue.name, queue.shards, queue.format, kind
        if key not in self._senders:
            self._drop_idle_senders()
            account = self.settings.storage.account
            self._senders[key] = Sender(
                queue, destination(), self.channel, self._send_tasks, self._outage, account
            )
        return self._senders[key]

    def _topic_sender(
        self, topic: Topic[Any], kind: int | str, sender_for: Callable[[Queue[Any]], Sender]
    ) -> Sender:
        key = topic.name, topic.allow_no_subscribers, kind
        if key not in self._senders:
            self._drop_idle_senders()
            self._senders[key] = TopicSender(
                topic, self.subscribers(topic), sender_for, self._send_tasks, self._outage
            )
        return self._senders[key]

    def _drop_idle_senders(self) -> None:
        """Each distinct delay has a sender, so they pile up. One that is dropped still works."""
        if len(self._senders) >= self._max_senders:
            self._senders = {key: s for key, s in self._senders.items() if not s.is_idle}
            self._max_senders = 64 + 2 * len(self._senders)

    async def close(self) -> None:
        await self._opening.cancel()
        await self._send_tasks.close(lambda: any(s.refused for s in self._senders.values()))
        if self.channel:
            await self.channel.bus.close()
        await self.store.close()
        await self.blobs.close()
        if self.records:
            await self.records.close()
