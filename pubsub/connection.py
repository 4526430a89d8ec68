"""One event loop's connections to storage and the bus, and all that is under way on them."""

from collections import Counter
from typing import Any

from pubsub.announcer import TIMEOUT, TriggerSender
from pubsub.puts import Puts
from pubsub.queue import Queue, require_queue
from pubsub.queue_client import OnMissing, QueueClient
from pubsub.sender import Sender
from pubsub.settings import Settings
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Tasks
from triggers.channel import Channel

log = get_logger("wakeq.publisher")


class Connection:
    def __init__(self, settings: Settings, requests: Counter[str]) -> None:
        self.settings = settings
        self.requests = requests
        """Storage requests made, by queue."""
        self.store, self.blobs = settings.storage.connect(create=settings.create)
        self.bus = settings.bus.connect() if settings.bus else None
        self.channel = Channel(self.bus) if self.bus else None
        self._puts = Puts()
        self._rings = Tasks()
        self._opening = Tasks()
        self._outboxes: dict[tuple[str, int, str, int], Sender] = {}
        self._tidy_at = 64

    def open_early(self) -> None:
        """Start to open the bus link, so that the first trigger does not wait for it."""
        if self.channel:
            self._opening.spawn(self.channel.open())

    def queue_client(self, queue: Queue[Any], *, only_existing: bool = False) -> QueueClient:
        """With `only_existing`, a missing queue is not created, and reads as empty."""
        require_queue(queue)
        missing: OnMissing = "create" if self.settings.create else "raise"
        missing = "empty" if only_existing else missing
        return QueueClient(queue, self.store, self.blobs, missing, self.requests)

    def sender(self, queue: Queue[Any], delay: int = 0) -> Sender:
        require_queue(queue)
        key = queue.name, queue.shards, queue.format, delay
        if key not in self._outboxes:
            self._tidy()
            account = self.settings.storage.account
            announcer = TriggerSender(self.channel, self._rings, account, queue, delay)
            self._outboxes[key] = Sender(self.queue_client(queue), announcer, self._puts, delay)
        return self._outboxes[key]

    def _tidy(self) -> None:
        """Each distinct delay has an outbox. One that is dropped while in use still works."""
        if len(self._outboxes) >= self._tidy_at:
            now = monotonic()
            self._outboxes = {
                key: outbox
                for key, outbox in self._outboxes.items()
                if self.channel and not outbox.announcer.cover.is_spent(now)
            }
            self._tidy_at = 64 + 2 * len(self._outboxes)

    async def close(self) -> None:
        await self._opening.cancel()
        await self._puts.close(TIMEOUT)
        if not any(outbox.announcer.refused for outbox in self._outboxes.values()):
            await self._rings.join(TIMEOUT)
        if self._rings:
            log.error("Closing with stored items that no trigger announced; run `wakeq notify`")
        await self._rings.cancel()
        if self.channel:
            await self.channel.bus.close()
        await self.store.close()
        await self.blobs.close()
