"""One event loop's connections to storage and the bus, and all that is under way on them."""

from collections import Counter, defaultdict
from typing import Any

from pubsub.pacer import Pacer
from pubsub.queue import Queue, require_queue
from pubsub.queue_client import OnMissing, QueueClient
from pubsub.sender import Outage, Sender, SendTasks
from pubsub.settings import Settings
from triggers._runtime.tasks import Tasks
from triggers.channel import Channel


class Connection:
    def __init__(self, settings: Settings, requests: Counter[str]) -> None:
        self.settings = settings
        self.requests = requests
        """Storage requests made, by queue."""
        self.store, self.blobs = settings.storage.connect(create=settings.create)
        self.bus = settings.bus.connect() if settings.bus else None
        self.channel = Channel(self.bus) if self.bus else None
        self._send_tasks, self._outage = SendTasks(), Outage()
        self._opening = Tasks()
        self._senders: dict[tuple[str, int, str, int], Sender] = {}
        self._max_senders = 64
        self._pacers: defaultdict[str, Pacer] = defaultdict(Pacer)

    def open_early(self) -> None:
        """Start to open the bus link, so that the first trigger does not wait for it."""
        if self.channel:
            self._opening.spawn(self.channel.open())

    def queue_client(self, queue: Queue[Any], *, only_existing: bool = False) -> QueueClient:
        """With `only_existing`, a missing queue is not created, and reads as empty."""
        require_queue(queue)
        missing: OnMissing = "create" if self.settings.create else "raise"
        missing = "empty" if only_existing else missing
        pacer = self._pacers[queue.name]
        return QueueClient(queue, self.store, self.blobs, missing, self.requests, pacer)

    def sender(self, queue: Queue[Any], delay: int = 0) -> Sender:
        require_queue(queue)
        key = queue.name, queue.shards, queue.format, delay
        if key not in self._senders:
            self._drop_idle_senders()
            client, account = self.queue_client(queue), self.settings.storage.account
            self._senders[key] = Sender(
                client, self.channel, self._send_tasks, self._outage, account, delay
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
