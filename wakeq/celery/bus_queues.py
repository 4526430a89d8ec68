"""Queues in this process's memory that the bus fills: for remote control, events and replies.

A message goes to every process that has bound a queue to its exchange, and each process matches
its routing key. Nothing is stored, so these make no storage request and leave no queue behind.
"""

import functools
import hashlib
import json
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, create_model

from listener import Retry
from triggers import ConfigurationError, EventBus, WakeqError
from triggers._runtime.log import get_logger
from triggers.bus import BusAddress
from wakeq.celery.messages import Received

log = get_logger("wakeq.celery")

_PART_LENGTH = 30_000
"""Quoting can double it, and it must still fit in one event."""
_MOST_PARTS = 500
_MOST_UNREAD = 10_000
_MESSAGES_REMEMBERED = 1000
_FLUSH_TIMEOUT = 2.0


class Part(BaseModel):
    """One piece of the JSON of a routing key and a message."""

    message_id: str
    index: int = Field(ge=0, lt=_MOST_PARTS)
    count: int = Field(ge=1, le=_MOST_PARTS)
    text: str


@functools.cache
def _part_type(exchange: str) -> type[Part]:
    """The bus filters by type, so a type for each exchange spares workers each other's events."""
    digest = hashlib.sha256(exchange.encode()).hexdigest()[:16]
    return create_model(f"CeleryMessage{digest}", __base__=Part)


@dataclass
class BusQueue:
    name: str
    auto_delete: bool
    bindings: dict[tuple[str, str], Callable[[str], bool]] = field(default_factory=dict)
    """For each exchange and binding key, the test of a routing key."""
    waiting: deque[Received] = field(default_factory=lambda: deque(maxlen=_MOST_UNREAD))
    wake: Callable[[], None] | None = None
    _has_overflowed: bool = False

    def put(self, item: Any) -> None:
        def settle(error: Exception | None) -> None:
            if isinstance(error, Retry):
                self.put(item)

        if len(self.waiting) == _MOST_UNREAD and not self._has_overflowed:
            self._has_overflowed = True
            log.warning("Queue %r has %d unread messages; it drops some", self.name, _MOST_UNREAD)
        self.waiting.append(Received(self.name, item, settle))
        if wake := self.wake:
            wake()


class BusQueues:
    def __init__(self, address: BusAddress | None) -> None:
        self._address = address
        self.queues: dict[str, BusQueue] = {}
        self._subscribed: set[str] = set()
        self._subscribing = threading.Lock()
        self._unsent: queue.Queue[tuple[str, str, Any] | threading.Event] | None = None
        self._starting = threading.Lock()

    @functools.cached_property
    def _bus(self) -> EventBus:
        if not self._address:
            raise ConfigurationError(
                "Celery's remote control, events, broadcasts and rpc:// results need a bus, and "
                "the bus is set to none. Set WAKEQ_BUS"
            )
        return EventBus(self._address)

    def bind(
        self, name: str, exchange: str, key: str, matches: Callable[[str], bool], auto_delete: bool
    ) -> None:
        """Returns once messages will arrive. The subscription lasts as long as the process."""
        with self._subscribing:
            if exchange not in self._subscribed:
                self._bus.subscribe(_Assembler(exchange, self._route), _part_type(exchange))
                self._subscribed.add(exchange)
        self.queues.setdefault(name, BusQueue(name, auto_delete)).bindings[exchange, key] = matches

    def send(self, exchange: str, routing_key: str, item: Any) -> None:
        text, message_id = json.dumps([routing_key, item]), os.urandom(8).hex()
        starts = range(0, len(text), _PART_LENGTH)
        if len(starts) > _MOST_PARTS:
            raise ValueError(
                f"This message is {len(text):,} bytes, and one on the bus may have "
                f"{_PART_LENGTH * _MOST_PARTS:,}. Keep large data in storage, and send its name"
            )
        part = functools.partial(_part_type(exchange), message_id=message_id, count=len(starts))
        for index, start in enumerate(starts):
            self._bus.publish(part(index=index, text=text[start : start + _PART_LENGTH]))

    def send_later(self, exchange: str, routing_key: str, item: Any) -> None:
        """For events. A worker sends them from its main loop, which a slow bus must not stall."""
        if not self._address:
            return
        with self._starting:
            if not self._unsent:
                self._unsent = queue.Queue()
                threading.Thread(target=self._send_unsent, name="wakeq-events", daemon=True).start()
        if self._unsent.qsize() < _MOST_UNREAD:
            self._unsent.put((exchange, routing_key, item))

    def flush(self) -> None:
        """Give the events so far a moment to be sent."""
        if self._unsent:
            self._unsent.put(reached := threading.Event())
            reached.wait(_FLUSH_TIMEOUT)

    def _send_unsent(self) -> None:
        assert self._unsent
        is_failing = False
        while True:
            entry = self._unsent.get()
            if isinstance(entry, threading.Event):
                entry.set()
                continue
            try:
                self.send(*entry)
                is_failing = False
            except (WakeqError, ValueError) as error:
                if not is_failing:
                    log.warning("Celery's events are being dropped: %s", error)
                is_failing = True

    def _route(self, exchange: str, routing_key: str, item: Any) -> None:
        for bound in list(self.queues.values()):
            bindings = list(bound.bindings.items())
            if any(name == exchange and matches(routing_key) for (name, _), matches in bindings):
                bound.put(item)


class _Assembler:
    """Observes one exchange, and joins each message's parts. A part may come twice, or never."""

    def __init__(self, exchange: str, on_message: Callable[[str, str, Any], None]) -> None:
        self._exchange, self._on_message = exchange, on_message
        self._parts: dict[str, dict[int, str] | None] = {}
        """Those of each recent message, or None once it has been passed on."""

    async def on_next(self, part: Part) -> None:
        if (parts := self._parts.setdefault(part.message_id, {})) is None:
            return
        parts[part.index] = part.text
        if len(self._parts) > _MESSAGES_REMEMBERED:
            del self._parts[next(iter(self._parts))]
        if len(parts) == part.count:
            self._parts[part.message_id] = None
            routing_key, item = json.loads("".join(parts[index] for index in sorted(parts)))
            self._on_message(self._exchange, routing_key, item)
