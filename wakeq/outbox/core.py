"""Encodes items as rows, and passes each commit to the right relay."""

import asyncio
import atexit
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from datetime import datetime
from typing import TypeVar

from listener.app import Listener
from pubsub import tracing
from pubsub.errors import InvalidItem
from pubsub.headers import (
    Headers,
    HeadersFunction,
    check_headers_function,
    gather_headers,
    with_trace,
)
from pubsub.jobs.publisher import job_pack
from pubsub.packing import EncodedPack, Packer
from pubsub.publisher import AsyncPublisher, require_items
from pubsub.queue import Queue, require_queue
from pubsub.settings import Options, check_names
from pubsub.stores.base import MAX_VISIBILITY
from pubsub.topics import Topic
from pubsub.wire import JobTag
from triggers._runtime.clock import Duration, seconds
from triggers._runtime.forks import PerProcess
from triggers._runtime.loop_thread import block_on, call_on, close_unattended, running_loop
from triggers.events import LinkUp
from wakeq.outbox.database import Begin
from wakeq.outbox.relay import REMINDER_DELAY, Relay
from wakeq.outbox.rows import Row, write_row

T = TypeVar("T")

_REMINDER_LEASE = 10


def reminder_queue_name(database: str) -> str:
    """Each database needs its own queue, since only its own listeners can act on a reminder."""
    return "-".join(["wakeq-outbox", *re.findall("[a-z0-9]+", database.lower())])[:63].rstrip("-")


class OutboxCore:
    """The part of an outbox that knows no database library. Making one does no I/O.

    With `blocking`, any thread may call it. Without, it is called on an event loop, and uses the
    database only on that loop.
    """

    def __init__(
        self,
        begin: Begin,
        queue: str,
        *,
        blocking: bool,
        headers: HeadersFunction | None,
        options: Options,
    ) -> None:
        check_names(options)
        check_headers_function(headers)
        self.queue = Queue(queue, str)
        self._begin, self._blocking = begin, blocking
        self._headers_function, self._options = headers, options
        self._relays = PerProcess[dict[asyncio.AbstractEventLoop, Relay]](dict)
        self._listener_relays = PerProcess[list[Relay]](list)
        if blocking:
            atexit.register(close_unattended, self.close)

    def write(
        self,
        insert: Callable[[Row], None],
        queue: Queue[T],
        item: T,
        delay: Duration,
        headers: Headers | None,
    ) -> str:
        """Encode an item and pass its row to `insert`. Gives the item's id."""
        require_queue(queue)
        with tracing.sending(queue.name) as trace:
            packer = self._packer(queue, delay, headers, trace)
            try:
                ((pack, _),) = packer.add(item) or packer.flush()
            except InvalidItem as error:
                raise InvalidItem(f"Queue {queue.name!r} refused the item: {error}") from None
            insert(write_row(queue, pack))
            if trace:
                tracing.sent_one(pack.ids[0])
        return pack.ids[0]

    def write_many(
        self,
        insert: Callable[[Row], None],
        queue: Queue[T],
        items: Iterable[T],
        delay: Duration,
        headers: Headers | None,
    ) -> int:
        """Encode items as they come, many to a row. Gives how many."""
        require_queue(queue)
        require_items(items, "publish_many")
        count = 0

        def insert_packs(packs: list[EncodedPack]) -> None:
            nonlocal count
            for pack, _ in packs:
                insert(write_row(queue, pack))
                count += len(pack)

        with tracing.sending(queue.name) as trace:
            packer = self._packer(queue, delay, headers, trace)
            try:
                for item in items:
                    insert_packs(packer.add(item))
            except InvalidItem as error:
                insert_packs(packer.flush())
                refusal = InvalidItem(
                    f"Queue {queue.name!r} refused item {count + 1:,}: {error}. The first "
                    f"{count:,} items are in the transaction; roll it back to publish none."
                )
                refusal.stored = count
                raise refusal from None
            insert_packs(packer.flush())
            if trace:
                tracing.sent_many(count)
        return count

    def write_job(
        self,
        insert: Callable[[Row], None],
        queue: Queue[T],
        item: T,
        tag: JobTag,
        at: datetime | None,
    ) -> None:
        """`write`, for a job with details. The tag's `submission` is the id of its row."""
        relay = self._relay()
        relay.connection.require_records(f"A job of queue {queue.name!r}")
        with tracing.sending(queue.name) as trace:
            insert(write_row(queue, job_pack(queue, item, tag, trace, relay.clock()), at))
            self._request_reminder_early()
            if trace:
                tracing.sent_one(tag.id)

    def before_commit(self) -> None:
        self._relay().block_for_reminder()

    async def before_commit_async(self) -> None:
        await self._relay().wait_for_reminder()

    def commit(self, commit: Callable[[], None], rows: Sequence[Row], *, others: bool) -> None:
        """Call `commit`, and then `after_commit` in the way that its outcome needs."""
        try:
            commit()
        except Exception:
            self.after_commit([], others=True)  # Only its answer may have been lost.
            raise
        self.after_commit(rows, others=others)

    def after_commit(self, rows: Sequence[Row], *, others: bool) -> None:
        """Start to send committed rows. `others` says that more may have been committed."""
        relay = self._relay()
        call_on(relay.loop, functools.partial(relay.send_committed, rows, others), Context())

    def attach(self, app: Listener) -> None:
        """Have `app` act on reminders. While it runs, commits here use its connections."""
        if not isinstance(app, Listener):
            raise TypeError(f"attach takes a Listener, not {type(app).__name__}")
        relay: Relay

        @app.on_batch(
            self.queue,
            size=1000,
            concurrency=1,
            lease=_REMINDER_LEASE,
            max_attempts=10**9,
            max_retry_delay=REMINDER_DELAY,
        )
        async def read_outbox(reminders: list[str]) -> None:
            await relay.handle_reminder()

        @app.on_startup
        async def start() -> None:
            nonlocal relay
            relay = Relay(self._begin, self.queue, app.async_publisher)
            self._listener_relays.get().append(relay)
            if not relay.connection.bus:  # No link-up will come.
                relay.recover_soon()

        @app.on_shutdown
        async def stop() -> None:
            self._listener_relays.get().remove(relay)
            await relay.close()

        async def on_link_up(event: LinkUp) -> None:
            relay.recover_soon()

        app.events.subscribe(on_link_up, LinkUp)
        self._options = self._options or app.describe().arguments

    async def close(self) -> None:
        """Finish what this loop has under way, and disconnect. A later commit connects again."""
        if relay := self._relays.get().pop(asyncio.get_running_loop(), None):
            await relay.close()

    def _packer(
        self, queue: Queue[T], delay: Duration, given: Headers | None, trace: Headers
    ) -> Packer[T]:
        wait = math.ceil(seconds(delay, "delay", most=MAX_VISIBILITY))
        if queue.key and not wait:  # A delayed item has no place in the order until it is due.
            raise ValueError(
                f"The outbox cannot keep the order of the key= of queue {queue.name!r}. If one "
                "item at a time for each key is enough, declare the key only in the listener"
            )
        relay = self._relay()
        if isinstance(queue, Topic):
            relay.connection.require_records(f"Topic {queue.name!r}")
        headers = with_trace(gather_headers(queue, self._headers_function, given), trace)
        self._request_reminder_early()
        return Packer(queue, packed=True, delay=wait, clock=relay.clock, headers=headers)

    def _request_reminder_early(self) -> None:
        """The reminder is then stored while the transaction goes on."""
        relay = self._relay()
        if not relay.covers_commit():
            call_on(relay.loop, relay.request_reminder, Context())

    def _relay(self) -> Relay:
        here = running_loop()
        for relay in self._listener_relays.get():
            # A blocking caller cannot wait for the loop that it is holding up.
            if (relay.loop is not here) if self._blocking else (relay.loop is here):
                return relay
        if not self._blocking:
            return self._own_relay()

        async def on_shared_loop() -> Relay:
            return self._own_relay()

        made = list(self._relays.get().values())
        return made[0] if made else block_on(on_shared_loop())

    def _own_relay(self) -> Relay:
        relays, loop = self._relays.get(), asyncio.get_running_loop()
        if loop not in relays:
            for ended in [other for other in list(relays) if other.is_closed()]:
                relays.pop(ended, None)
            relays[loop] = Relay(self._begin, self.queue, AsyncPublisher(**self._options))
        return relays[loop]
