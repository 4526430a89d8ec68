"""Moves rows from the outbox's table to their queues, and stores reminders."""

import asyncio
import contextlib
import math
from collections.abc import Sequence

from pubsub.client import connection_of
from pubsub.jobs.details import create_job
from pubsub.packing import fit, new_id
from pubsub.publisher import AsyncPublisher
from pubsub.queue import Queue
from pubsub.sender import Due
from pubsub.wire import Pack
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic, wall_clock, wall_time
from triggers._runtime.log import get_logger
from triggers._runtime.loop_thread import block_on
from triggers._runtime.tasks import Signal, Tasks
from triggers._runtime.text import describe
from triggers.errors import Unavailable
from wakeq.outbox.database import Begin, HeldRows, pages
from wakeq.outbox.rows import Row, read_destination, read_pack

log = get_logger("wakeq.outbox")

REMINDER_DELAY = 15
_COMMIT_TIME = 10
"""A commit starts with a reminder that is at least this far off. So each serves for 5 seconds."""
_REMINDER_TIMEOUT = 1.0
"""How long commits wait for a reminder to be stored, counted from when that began."""
_GRACE = 2.0
"""How long a listener leaves rows to their own publisher, which may be alive and sending them."""
_PAGE_BYTES = 8 * 1024 * 1024
"""The most that a listener reads at once."""
_DELETE_DELAY = 0.05
_RECOVERY_SEND_TIMEOUT = 25.0
_CLOSE_TIMEOUT = 3.0
_REMINDER_RETRY = Backoff(0.5, 5)


class Relay:
    """It belongs to the event loop on which it is made."""

    def __init__(self, begin: Begin, reminder_queue: Queue[str], publisher: AsyncPublisher) -> None:
        self._begin, self._reminder_queue, self._publisher = begin, reminder_queue, publisher
        self.connection = connection_of(publisher)
        self.loop, self.clock = asyncio.get_running_loop(), wall_clock()
        self._tasks, self._recoveries = Tasks(), Tasks()

        self._reminder_due = -math.inf
        """No listener gets the latest stored reminder before this time."""
        self._reminder_needed = -math.inf
        """Some row needs a reminder that comes no sooner than this."""
        self._storing_reminder_since: float | None = None
        self._reminder_stored = Signal()

        self._held = HeldRows()
        self._sent: list[str] = []
        self._deleting = self._failing = False
        self._recovering = asyncio.Lock()

    async def close(self) -> None:
        await self._recoveries.cancel(_CLOSE_TIMEOUT)
        await self._tasks.join(_CLOSE_TIMEOUT)
        if self._held.rows:
            log.warning("Closing with rows in the outbox; an attached listener will send them")
        await self._tasks.cancel(_CLOSE_TIMEOUT)
        await self._publisher.close()

    # Storing reminders

    def covers_commit(self) -> bool:
        """Whether a stored reminder will find a commit that starts now. Any thread may ask."""
        return self.loop.time() + _COMMIT_TIME <= self._reminder_due

    def request_reminder(self) -> None:
        """Keep trying until a reminder is stored that comes `_COMMIT_TIME` from now, or later."""
        self._reminder_needed = monotonic() + _COMMIT_TIME
        if self._reminder_due < self._reminder_needed and self._storing_reminder_since is None:
            self._storing_reminder_since = monotonic()
            self._tasks.spawn(self._store_reminders())

    async def wait_for_reminder(self) -> None:
        """Wait until a reminder covers a commit that starts now, or for `_REMINDER_TIMEOUT`.

        That time counts from the start of an outage, so only its first commits wait.
        """
        self.request_reminder()
        if self._storing_reminder_since is not None:
            left = self._storing_reminder_since + _REMINDER_TIMEOUT - monotonic()
            if left > 0:
                await self._reminder_stored.wait(left)

    def block_for_reminder(self) -> None:
        """`wait_for_reminder`, for another thread."""
        if not self.covers_commit():
            # A listener's loop may be stuck or ending, so this thread keeps the time too.
            with contextlib.suppress(TimeoutError, RuntimeError):
                block_on(self.wait_for_reminder(), self.loop, _REMINDER_TIMEOUT)

    async def _store_reminders(self) -> None:
        failures = 0
        while self._reminder_due < self._reminder_needed:
            began = monotonic()
            reminder = Pack([new_id()], wall_time(), [self._reminder_queue.codec.encode("look")])
            try:
                await self.connection.sender(self._reminder_queue, REMINDER_DELAY).send(reminder)
            except Exception as error:
                if not failures:
                    log.warning("The outbox cannot reach its listeners: %s", describe(error))
                failures += 1
                await asyncio.sleep(_REMINDER_RETRY.delay(failures))
            else:
                self._reminder_due = began + REMINDER_DELAY
                self._reminder_stored.notify()
        self._storing_reminder_since = None

    # Sending what this process has committed

    def send_committed(self, rows: Sequence[Row], others: bool) -> None:
        for row in rows:
            if self._held.add(row):
                self._tasks.spawn(self._send_and_delete(row))
            else:
                others = True
        if others or self._reminder_due <= monotonic():
            self.request_reminder()

    async def _send_and_delete(self, row: Row) -> None:
        try:
            await self._send(row)
        except Exception as error:
            self._held.remove(row.id)
            self._leave_to_listener(error)
            return
        self._sent.append(row.id)
        if not self._deleting:
            self._deleting = True
            self._tasks.spawn(self._delete_sent())

    async def _send(self, row: Row) -> None:
        (pack, at), queue = read_pack(row), read_destination(row.destination)
        due = Due(pack.delay) if at is None else await self.connection.due_at(at)
        sender, pack.delay = self.connection.sender(queue, due.delay), due.delay
        if pack.job:  # It shares its message with no other item.
            stored, _ = await sender.put(fit(pack)[0], due)
            await create_job(self.connection, queue, pack)
        else:
            stored = await sender.store(pack, due)
        await sender.wait_for_trigger(stored)

    async def _delete_sent(self) -> None:
        while self._sent:
            await asyncio.sleep(_DELETE_DELAY)  # Many commits then share one statement.
            ids, self._sent = self._sent, []
            try:
                async with self._begin() as transaction:
                    for page in pages(ids):
                        await transaction.delete(page)
            except Exception as error:
                self._leave_to_listener(error)
            else:
                self._failing = False
            for row_id in ids:
                self._held.remove(row_id)
        self._deleting = False

    def _leave_to_listener(self, error: Exception) -> None:
        if not self._failing:
            self._failing = True
            log.warning("Rows stay in the outbox, for a listener to send: %s", describe(error))
        self.request_reminder()

    # Recovering what any process has left

    async def handle_reminder(self) -> None:
        """If rows remain, the next reminder is stored before this one is deleted."""
        if not await self._recover():
            self.request_reminder()
            needed = self._reminder_needed
            while self._reminder_due < needed:
                await self._reminder_stored.wait()

    def recover_soon(self) -> None:
        async def recover() -> None:
            try:
                await self.handle_reminder()
            except Exception as error:
                self._leave_to_listener(error)

        if len(self._recoveries) < 2:  # If one is waiting to start, it will do.
            self._recoveries.spawn(recover())

    async def _recover(self) -> bool:
        """Send the rows that are in the table now. Gives whether all of them are gone."""
        async with self._recovering:
            if not (before := await self._id_range()):
                return True
            await asyncio.sleep(_GRACE)
            after: str | None = ""
            while after is not None:
                after = await self._recover_page(after, before[1])
            # Another listener may have locked some, and it may yet die.
            left = await self._id_range()
            return not left or left[0] > before[1]

    async def _id_range(self) -> tuple[str, str] | None:
        async with self._begin() as transaction:
            return await transaction.id_range()

    async def _recover_page(self, after: str, last: str) -> str | None:
        """Gives the id after which to go on, if there is any point in that."""
        async with self._begin() as transaction:
            ids, size = [], 0
            for row_id, row_size in await transaction.lock(after, last):
                if size < _PAGE_BYTES:
                    ids.append(row_id)
                    size += row_size
            if not ids:
                return None
            rows = await transaction.read(ids)
            sends = [asyncio.wait_for(self._send(row), _RECOVERY_SEND_TIMEOUT) for row in rows]
            errors = await asyncio.gather(*sends, return_exceptions=True)
            failed = {row.id: error for row, error in zip(rows, errors, strict=True) if error}
            if sent := [row.id for row in rows if row.id not in failed]:
                await transaction.delete(sent)
                log.info("Sent %d rows that were left in the outbox", len(sent))
        if failed:
            row_id, error = next(iter(failed.items()))
            log.error(
                "%d rows stay in the outbox and will be tried again. The first is %r: %s",
                len(failed),
                row_id,
                describe(error),
            )
            if not sent and isinstance(error, Unavailable | TimeoutError):
                return None
        return ids[-1]
