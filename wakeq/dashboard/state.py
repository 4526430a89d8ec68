"""What the dashboard knows while a page is open. Pages are drawn from this, with no I/O.

1. An `AccountMonitor` follows the bus, and counts a queue only when there is a reason to.
2. A page asks for more, such as waiting items, through a `Reading`. That is fetched again only
   after the queue's next count, so an idle queue costs nothing. No reading leases a message.
3. A change runs in the background as an `Operation`, and so does a listing that needs leases.
"""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from listener.description import Description
from listener.schedules import Cron
from pubsub import AsyncPublisher, Depth, Queue
from pubsub.errors import TableNotFound
from pubsub.queue_client import POISON
from pubsub.settings import Settings
from pubsub.stores.base import MAX_MESSAGES_PER_READ
from pubsub.topics import Subscriber, Topic, list_topics
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks, all_of
from triggers._runtime.text import describe, printable
from triggers.errors import Unavailable, WakeqError, hide_secrets
from wakeq.dashboard.history import Chart, History
from wakeq.dashboard.letters import Listing
from wakeq.monitor import AccountMonitor

log = get_logger("wakeq.dashboard")

T = TypeVar("T")

_OUTCOME_SHOWN, _FAILURE_SHOWN = 20, 300  # Seconds.
_RECOUNT_AFTER = 30
_LONGEST_FETCH = 10
_MOST_READINGS = 64


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, WakeqError) else describe(error)


@dataclass(slots=True)
class Reading(Generic[T]):
    """The latest answer to one question. It stays while the next is fetched."""

    value: T | None = None
    error: str = ""
    answered: bool = False
    fetching: bool = False
    version: object = None


@dataclass(slots=True)
class Operation:
    title: str
    leases_dead_letters: bool = False
    done: int = 0
    total: int = 0
    """0 if its progress cannot be measured."""
    outcome: str = ""
    failed: bool = False
    shown_until: float | None = None

    @property
    def running(self) -> bool:
        return self.shown_until is None


class State:
    def __init__(self, description: Description, settings: Settings) -> None:
        self.changed = Signal()
        self.failure = ""
        """An error that trying again will not mend, such as a revoked key."""
        self.started = monotonic()
        self.tasks = Tasks(self._fail)
        self.fetches = 0
        self.queues: dict[str, QueueView] = {}
        self.topics: Reading[None] = Reading()
        self.monitor = AccountMonitor(settings, self._on_change, self._fail)
        self.admin, self.connection = self.monitor.admin, self.monitor.connection
        self.publisher = AsyncPublisher.borrowing(self.connection)
        for each in description.queues:
            self._add(each.queue, declared=True, cron=each.cron)
        for each in description.queues:
            if each.output and not isinstance(each.output, Topic):
                self._add(each.output, declared=True)
        self.read_topics()

    @property
    def loading(self) -> bool:
        return bool(self.fetches) or not all(each.monitor.counts for each in self.queues.values())

    @property
    def operating(self) -> bool:
        return any(one.running for each in self.queues.values() for one in each.operations)

    def chart(self, queues: "list[QueueView]") -> Chart:
        return Chart.of([each.history for each in queues], self.started, monotonic())

    def reload(self) -> None:
        """Someone loaded the overview. A purge elsewhere sends no trigger, so count again."""
        self.read_topics()
        for each in self.queues.values():
            if monotonic() - each.changed_at > _RECOUNT_AFTER:
                each.reload()

    def read_topics(self) -> None:
        if self.connection.records:
            self.fetch(self.topics, self._add_subscribers, object())

    def fetch(self, reading: Reading[T], ask: Callable[[], Awaitable[T]], version: object) -> None:
        """Update `reading` in the background, unless it is of this version."""

        async def update() -> None:
            try:
                reading.value, reading.error = await ask(), ""
            except Exception as error:
                reading.error = explain(error)
            reading.answered, reading.fetching = True, False
            self.fetches -= 1
            self.changed.notify()

        if reading.version != version and not reading.fetching:
            reading.version, reading.fetching = version, True
            self.fetches += 1
            self.tasks.spawn(update())

    async def until(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline = monotonic() + timeout
        while not condition() and monotonic() < deadline:
            await self.changed.wait(deadline - monotonic())

    async def answer(self, reading: Reading[T]) -> T:
        """For an action, which cannot begin without it."""
        await self.until(lambda: not reading.fetching, _LONGEST_FETCH)
        if reading.value is None or reading.error:
            raise Unavailable(reading.error or "Storage has not answered yet. Try again.")
        return reading.value

    async def close(self) -> None:
        await self.tasks.cancel()
        await self.monitor.close()

    async def _add_subscribers(self) -> None:
        try:
            topics = await list_topics(self.connection.require_records("Listing topics"))
        except TableNotFound:
            return

        async def add(topic: Topic[Any]) -> None:
            for row in await self.connection.subscribers(topic).rows():
                self._add(row.subscriber, declared=False)

        await all_of([add(topic) for topic in topics])

    def _add(self, queue: Queue[Any], *, declared: bool, cron: Cron | None = None) -> None:
        if queue.name not in self.queues:
            self.queues[queue.name] = QueueView(self, queue, cron, declared=declared)

    def _on_change(self, name: str | None) -> None:
        if name:
            self.queues[name].record()
        self.changed.notify()

    def _fail(self, error: BaseException) -> None:
        log.error("The dashboard has stopped following some queues: %s", explain(error))
        self.failure = self.failure or explain(error)
        self.changed.notify()


class QueueView:
    """All that pages show of one queue."""

    def __init__(
        self, state: State, queue: Queue[Any], cron: Cron | None, *, declared: bool
    ) -> None:
        self._state, self.queue, self.name, self.cron = state, queue, queue.name, cron
        self.declared = declared
        """Whether the app declares it, so that its item type is known."""
        subscriber = queue if isinstance(queue, Subscriber) else None
        self.topic = subscriber.topic.name if subscriber else ""
        self.short_name = subscriber.subscriber_name if subscriber else queue.name
        self.label = f"{self.topic} / {self.short_name}" if subscriber else queue.name
        self.monitor = state.monitor.add(queue)
        self.history = History()
        self.changed_at = monotonic()
        self.full_listing: Listing | None = None
        self._operations: list[Operation] = []
        self._readings: dict[Hashable, Reading[Any]] = {}
        self._first_letters: Reading[Listing] = Reading()
        self._blob_name, self._blob = "", Reading[bytes]()
        self._early_dead: Reading[int] = Reading()
        self._reloads = 0

    @property
    def depth(self) -> Depth | None:
        return self.monitor.depth

    @property
    def ready(self) -> int | None:
        return self.depth.items - self.depth.scheduled if self.depth else None

    @property
    def dead(self) -> int:
        return self.depth.dead_letters if self.depth else self._early_dead.value or 0

    @property
    def operations(self) -> list[Operation]:
        """Those that are running, or ended a short while ago."""
        now = monotonic()
        return [each for each in self._operations if (each.shown_until or now) >= now]

    @property
    def leasing_dead_letters(self) -> bool:
        return any(each.running and each.leases_dead_letters for each in self._operations)

    def record(self) -> None:
        self.changed_at = monotonic()
        self.history.record(self.changed_at, self.ready, self.monitor.triggers)
        if self.depth and self.dead <= MAX_MESSAGES_PER_READ:
            self.full_listing = None

    def reload(self) -> None:
        self._reloads += 1
        self.monitor.count_again()

    def read(self, question: Hashable, ask: Callable[[], Awaitable[T]]) -> Reading[T]:
        reading = self._readings[question] = self._readings.pop(question, Reading())
        if len(self._readings) > _MOST_READINGS:
            del self._readings[next(iter(self._readings))]
        self._fetch(reading, ask)
        return reading

    def count_dead_early(self) -> None:
        """One request, for a page that should not wait for every queue's first full count."""
        if not self.depth:
            client = self._state.connection.queue_client(self.queue, only_existing=True)
            self._state.fetch(self._early_dead, lambda: client.count(POISON), "once")

    def read_blob(self, name: str) -> Reading[bytes]:
        """A blob never changes, and may be large. So it is fetched once, and only one is kept."""
        if self._blob_name != name:
            self._blob_name, self._blob = name, Reading()
        if self._blob.value is None:
            client = self._state.connection.queue_client(self.queue, only_existing=True)
            self._fetch(self._blob, lambda: client.get_blob(name))
        return self._blob

    def dead_letters(self) -> Reading[Listing]:
        """The full listing, if someone asked for one. Otherwise, those that a peek can see."""

        async def peek() -> Listing:
            admin = self._state.admin
            return Listing(await admin.dead_letters(self.queue, limit=MAX_MESSAGES_PER_READ))

        if self.full_listing:
            return Reading(self.full_listing, answered=True)
        if not self.leasing_dead_letters:  # A peek would miss the leased ones.
            self._fetch(self._first_letters, peek)
        return self._first_letters

    def start(self, operation: Operation, work: Callable[[], Awaitable[str]], who: str) -> None:
        """Run `work`, which gives a sentence that says what it did, and log both ends."""

        async def run() -> None:
            try:
                operation.outcome = await work()
            except Exception as error:
                operation.outcome, operation.failed = explain(error), True
                log.error("%s: failed for %s: %s", subject, who, operation.outcome)
            else:
                log.info("%s: done for %s: %s", subject, who, operation.outcome)
                await self.monitor.count_now()  # The outcome is then shown beside its effect.
            shown = _FAILURE_SHOWN if operation.failed else _OUTCOME_SHOWN
            operation.shown_until = monotonic() + shown
            self.reload()
            self._state.changed.notify()

        subject = f"Queue {self.name!r}: {printable(hide_secrets(operation.title))}"
        log.warning("%s: asked for by %s", subject, who)
        self._operations = [each for each in self._operations if each.running] + [operation]
        self._state.tasks.spawn(run())
        self._state.changed.notify()

    def _fetch(self, reading: Reading[T], ask: Callable[[], Awaitable[T]]) -> None:
        async def ask_or_count_again() -> T:
            try:
                return await ask()
            except Unavailable:
                self.monitor.count_again()  # The reading is tried again after that count.
                raise

        self._state.fetch(reading, ask_or_count_again, (self.monitor.counts, self._reloads))
