"""The kombu transport: routes what Celery publishes, and delivers what arrives.

kombu's virtual transport supplies exchanges and bindings. Its polling and its way of putting
messages back are replaced: a delivered message stays leased until Celery settles it.
"""

# kombu has few types.
# mypy: disable-error-code="import-untyped, no-untyped-call, override, assignment"

import contextlib
import os
import socket
import weakref
from collections import deque
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from time import monotonic
from typing import Any, NamedTuple

from amqp.protocol import queue_declare_ok_t
from kombu.exceptions import OperationalError
from kombu.transport import virtual

from listener import Reject, Retry
from listener.rules.outcome import NotRun
from pubsub import InvalidItem, NotAnnounced, PublishError
from triggers import ConfigurationError
from triggers._runtime.loop_thread import block_on
from triggers._runtime.text import describe
from triggers.errors import Unavailable
from wakeq.celery.internals import celery_apps, let_thread_pools_drop_tasks
from wakeq.celery.leasing import Leasing
from wakeq.celery.messages import Payload, Received, seconds_until_due, to_item, to_payload
from wakeq.celery.names import is_reply_queue, queue_for
from wakeq.celery.settings import Broker, broker_for


class _Consumer(NamedTuple):
    queue: str
    no_ack: bool
    callback: Callable[[Any], object]
    is_stored: bool


class _Unacked(NamedTuple):
    received: Received
    message: Any
    """None once its consumer is cancelled."""


class Channel(virtual.Channel):
    def __init__(self, connection: "Transport", **options: Any) -> None:
        super().__init__(connection, **options)
        self._broker: Broker = connection.broker
        self._wake = connection.wake
        self._leasing = Leasing(self._broker, self._wake)
        self._consuming: dict[str, _Consumer] = {}
        self._unacked: dict[str, _Unacked] = {}
        self._auto_deleted: set[str] = set()
        self._prefetch = 0
        self._has_leased = self._leasing_is_stale = False

    # Declaring. A stored queue is created when it is first used, so this makes no request.

    def queue_declare(
        self, queue: str | None = None, passive: bool = False, auto_delete: bool = False, **_: Any
    ) -> Any:
        queue = queue or f"amq.gen-{self._next_delivery_tag()}"
        if is_reply_queue(queue):
            self._broker.bus_queues.bind(queue, "", queue, queue.__eq__, auto_delete=False)
        elif auto_delete:
            self._auto_deleted.add(queue)
        return queue_declare_ok_t(queue, self._size(queue) if passive else 0, 0)

    def queue_bind(
        self, queue: str, exchange: str | None = None, routing_key: str = "", **options: Any
    ) -> None:
        if not (exchange and self._is_on_bus(exchange)):
            super().queue_bind(queue, exchange, routing_key, **options)
            return
        kind = self.typeof(exchange)
        table = [kind.prepare_bind(queue, exchange, routing_key, None)]

        def matches(key: str) -> bool:
            return bool(kind.lookup(table, exchange, key, None))

        auto_delete = queue in self._auto_deleted
        self._broker.bus_queues.bind(queue, exchange, routing_key, matches, auto_delete)

    def queue_unbind(
        self, queue: str, exchange: str | None = None, routing_key: str = "", **options: Any
    ) -> None:
        if on_bus := self._broker.bus_queues.queues.get(queue):
            on_bus.bindings.pop((exchange or "", routing_key), None)
        else:
            super().queue_unbind(queue, exchange, routing_key, **options)

    def queue_delete(self, queue: str, **options: Any) -> None:
        if not self._broker.bus_queues.queues.pop(queue, None):
            super().queue_delete(queue, **options)

    def _size(self, queue: str) -> int:
        if on_bus := self._broker.bus_queues.queues.get(queue):
            return len(on_bus.waiting)
        return self._broker.admin.depth(queue_for(queue)).items

    def _purge(self, queue: str) -> int:
        if on_bus := self._broker.bus_queues.queues.get(queue):
            count = len(on_bus.waiting)
            on_bus.waiting.clear()
            return count
        return self._broker.admin.purge(queue_for(queue))

    def _is_on_bus(self, exchange: str) -> bool:
        is_fanout: bool = self.typeof(exchange).type == "fanout"
        return is_fanout or exchange.endswith(".pidbox") or _is_for_events(exchange)

    # Publishing

    def basic_publish(self, message: Payload, exchange: str, routing_key: str, **_: Any) -> None:
        self._inplace_augment_message(message, exchange, routing_key)
        item, task = to_item(message), message["headers"].get("task")
        if not exchange:
            return self._publish_to_queue(routing_key, item, task)
        if _is_for_events(exchange):
            self.connection.has_sent_events = True
            return self._broker.bus_queues.send_later(exchange, routing_key, item)
        if task:
            self._declare_task_queues(exchange)
        if self._is_on_bus(exchange):
            return self._broker.bus_queues.send(exchange, routing_key, item)
        queues = self._lookup(exchange, routing_key)
        if task and not queues:
            raise ConfigurationError(
                f"Task {task!r} was not sent: no queue is bound to exchange {exchange!r} by the "
                f"routing key {routing_key!r}. Add one to task_queues, or give queue="
            )
        for queue in queues:
            self._publish_to_queue(queue, item, task)
        return None

    def _declare_task_queues(self, exchange: str) -> None:
        """No server keeps the bindings, and Celery declares only the queue that it has chosen."""
        for app in celery_apps():
            for queue in list(app.amqp.queues.values()):
                for binding in (queue, *queue.bindings):
                    if binding.exchange and binding.exchange.name == exchange:
                        binding.exchange(self).declare()
                        if not self._is_on_bus(exchange):
                            self.queue_bind(queue.name, exchange, binding.routing_key)

    def _publish_to_queue(self, queue: str, item: Any, task: str | None) -> None:
        if is_reply_queue(queue):
            if task:
                raise ConfigurationError(
                    f"Task {task!r} was not sent: a queue whose name is a bare UUID is taken to be "
                    "for rpc:// results. Give the queue's name a prefix"
                )
            return self._broker.bus_queues.send("", queue, item)
        try:
            self._broker.publisher.publish(queue_for(queue), item, delay=seconds_until_due(item))
        except (InvalidItem, NotAnnounced):
            raise
        except PublishError as error:  # The publisher has retried already, so kombu need not.
            raise OperationalError(str(error)) from error
        return None

    # Consuming

    def basic_consume(
        self, queue: str, no_ack: bool, callback: Any, consumer_tag: str, **_: Any
    ) -> None:
        if on_bus := self._broker.bus_queues.queues.get(queue):
            on_bus.wake = self._wake
        self._consuming[consumer_tag] = _Consumer(queue, no_ack, callback, is_stored=not on_bus)
        self._update_leasing_soon()

    def basic_qos(
        self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False
    ) -> None:
        self._prefetch = prefetch_count
        self._update_leasing_soon()

    def basic_cancel(self, consumer_tag: str) -> None:
        if not (consumer := self._consuming.pop(consumer_tag, None)):
            return
        if consumer.is_stored:
            block_on(self._leasing.cancel(consumer.queue))
            self._release_when_dropped(consumer.queue)
            self._update_leasing_soon()
        elif on_bus := self._broker.bus_queues.queues.get(consumer.queue):
            on_bus.wake = None
            if on_bus.auto_delete:
                self.queue_delete(consumer.queue)

    def _release_when_dropped(self, queue: str) -> None:
        """At a warm shutdown Celery forgets its prefetched tasks, and does not reject them.

        It keeps the channel open until its running tasks end. A message that nothing refers to
        can never be run or acknowledged, so it goes back to the queue at that moment.
        """
        for tag, (received, message) in self._unacked.copy().items():
            if received.queue == queue and message is not None:
                self._unacked[tag] = _Unacked(received, None)
                weakref.finalize(message, self._settle, tag, NotRun()).atexit = False
        let_thread_pools_drop_tasks()

    def _update_leasing_soon(self) -> None:
        """Celery names its queues one by one, and they should share a listener."""
        self._leasing_is_stale = True
        self._wake()

    def deliver_one(self) -> bool:
        """Pass one message to its consumer, if one is waiting and the prefetch count allows."""
        self._raise_failure()
        stored = {one.queue: one for one in self._consuming.values() if one.is_stored}
        if self._leasing_is_stale and stored:
            self._leasing_is_stale, self._has_leased = False, True
            block_on(self._leasing.follow(stored, self._prefetch))
        for consumer in list(self._consuming.values()):
            on_bus = self._broker.bus_queues.queues.get(consumer.queue)
            if on_bus and (received := _take(on_bus.waiting)):
                return self._deliver(received, consumer)
        has_room = not self._prefetch or len(self._unacked) < self._prefetch
        if has_room and (received := _take(self._leasing.waiting)):
            return self._deliver(received, stored[received.queue])
        return False

    def basic_get(self, queue: str, no_ack: bool = False, **_: Any) -> Any:
        if on_bus := self._broker.bus_queues.queues.get(queue):
            received = _take(on_bus.waiting)
        else:
            self._has_leased = True
            received = block_on(self._leasing.get(queue))
            self._raise_failure()
        return received and self._to_message(received, no_ack)

    def _raise_failure(self) -> None:
        if self._leasing.failure:
            raise self._leasing.failure

    def _deliver(self, received: Received, consumer: _Consumer) -> bool:
        if message := self._to_message(received, consumer.no_ack):
            consumer.callback(message)
        return True

    def _to_message(self, received: Received, no_ack: bool) -> Any:
        tag = self._next_delivery_tag()
        try:
            payload = to_payload(received.item)
            payload["properties"]["delivery_tag"] = tag
            payload["properties"]["delivery_info"]["redelivered"] = received.redelivered
            message = self.Message(payload, channel=self)
        except Exception as error:  # Anyone may have put anything in the queue.
            received.settle(Reject(f"it is not a Celery message: {describe(error)}"))
            return None
        if no_ack:
            received.settle(None)
        else:
            self._unacked[tag] = _Unacked(received, message)
        return message

    # Settling, on any thread

    def basic_ack(self, delivery_tag: str, multiple: bool = False) -> None:
        if multiple and delivery_tag in (tags := list(self._unacked)):
            for earlier in tags[: tags.index(delivery_tag)]:
                self._settle(earlier, None)
        self._settle(delivery_tag, None)

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        if not requeue:
            self._settle(delivery_tag, Reject("Celery rejected it; the worker's log says why"))
        elif unacked := self._unacked.get(delivery_tag):
            # A task that kills its pool process is requeued each time, so repeats must slow down.
            after = None if unacked.received.redelivered else 0
            self._settle(delivery_tag, Retry("Celery requeued it", after=after))

    def basic_recover(self, requeue: bool = False) -> None:
        for tag in list(self._unacked):
            self._settle(tag, NotRun())

    def _settle(self, tag: str, error: Exception | None) -> None:
        if unacked := self._unacked.pop(tag, None):
            unacked.received.settle(error)
            if self._leasing.waiting:
                self._wake()

    def close(self) -> None:
        # A forked child closes the connections that it inherits, but the leases are its parent's.
        if not self.closed and self.connection.pid == os.getpid():
            for tag in list(self._consuming):
                self.basic_cancel(tag)
            if self._has_leased:
                block_on(self._leasing.close())
            self._unacked.clear()
        super().close()


class Transport(virtual.Transport):
    Channel = Channel
    driver_name = "wakeq"
    can_parse_url = True  # It uses no URL. This stops kombu from showing a default one.
    connection_errors = (*virtual.Transport.connection_errors, Unavailable)

    def __init__(self, client: Any, **options: Any) -> None:
        super().__init__(client, **options)
        self.broker, self.pid = broker_for(client.transport_options), os.getpid()
        has_bus = self.broker.settings.bus is not None
        # Celery goes by these two to leave out remote control and mingling, which need the bus.
        self.driver_type = "wakeq" if has_bus else "wakeq-without-bus"
        kinds = {"direct", "topic", "fanout"} if has_bus else {"direct", "topic"}
        self.implements = self.implements.extend(asynchronous=True, exchange_type=frozenset(kinds))
        self.has_sent_events = False
        self._hub: Any = None

    @property
    def default_connection_params(self) -> dict[str, Any]:
        return {}

    def as_uri(self, uri: str | None, include_password: bool = False, mask: str = "**") -> str:
        return f"wakeq://{self.broker.settings.storage.account}"

    def driver_version(self) -> str:
        return version("wakeq")

    @cached_property
    def _wake_sockets(self) -> tuple[socket.socket, socket.socket]:
        """Celery's thread waits on the first, and other threads write to the second."""
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        return reader, writer

    def wake(self) -> None:
        if sockets := vars(self).get("_wake_sockets"):
            with contextlib.suppress(OSError):  # It is full of wake-ups already, or closed.
                sockets[1].send(b"\0")

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        reader = self._wake_sockets[0]
        deadline = None if timeout is None else monotonic() + timeout
        while not any(channel.deliver_one() for channel in list(self.channels)):
            reader.settimeout(None if deadline is None else max(0, deadline - monotonic()))
            try:
                reader.recv(4096)
            except BlockingIOError:
                raise TimeoutError("timed out") from None
        # More may be waiting. The event loop comes back for it after its timers and its other work.
        if self._hub:
            self.wake()

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self._hub = loop
        loop.add_reader(self._wake_sockets[0], self._on_woken)
        self.wake()

    def _on_woken(self) -> None:
        reader = self._wake_sockets[0]
        reader.settimeout(0)
        with contextlib.suppress(BlockingIOError):
            reader.recv(4096)
        with contextlib.suppress(TimeoutError):
            self.drain_events(self, timeout=0)

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        if self.pid != os.getpid():
            return
        if self.has_sent_events:
            self.broker.bus_queues.flush()
        if sockets := vars(self).pop("_wake_sockets", None):
            if self._hub and sockets[0].fileno() in self._hub.readers:
                self._hub.remove(sockets[0])
            for end in sockets:
                end.close()


def _take(waiting: deque[Received]) -> Received | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _is_for_events(exchange: str) -> bool:
    return any(exchange == app.conf.event_exchange for app in celery_apps())
