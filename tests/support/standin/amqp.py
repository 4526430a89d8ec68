"""The AMQP side: tokens, sends, deliveries and peeks, on Proton's engine with no I/O of its own."""

from urllib.parse import urlsplit

from proton import (
    Collector,
    Condition,
    Connection,
    Delivery,
    Event,
    Message,
    Transport,
    int32,
    symbol,
    timestamp,
)

BUSY = "The request was terminated because the namespace is being throttled. Error code : 50009."
# The SDK cannot read a rejection that has no info.
SERVER_BUSY = Condition("com.microsoft:server-busy", BUSY, {symbol("tracking-id"): "0"})
NOT_FOUND = Condition("amqp:not-found", "The messaging entity could not be found.")
IDLE = Condition("amqp:link:detach-forced", "The link was idle for too long.")


class Broker:
    """Routes between the connections that are open now."""

    def __init__(self, namespace):
        self.namespace = namespace
        self.peers = set()
        self.receivers = {}  # (topic, subscription) -> {link: its peer}

    def attached(self):
        return {entity for entity, links in self.receivers.items() if links}

    def deliver(self, entity):
        subscription = self.namespace.subscription(*entity)
        for link, peer in self.receivers.get(entity, {}).items():
            while subscription and subscription.messages and link.credit > 0:
                expiry, encoded = subscription.messages.popleft()
                if expiry > self.namespace.now():
                    self.namespace.counts["deliveries"] += 1
                    _transfer(link, encoded)
            peer.flush()

    def detach_deleted(self):
        for peer in self.peers:
            peer.detach(NOT_FOUND, lambda entity: not self.namespace.has(*entity))

    def drop_links(self, how):
        for peer in list(self.peers):
            if how == "reset":
                peer.disconnect()
            elif how == "stall":
                peer.forget_links()
            elif how == "close":
                peer.close()
            else:
                peer.detach({"idle": IDLE, "silent": None}[how], lambda entity: True)


class Peer:
    """One client's connection."""

    def __init__(self, broker, write, disconnect):
        self.broker, self.namespace = broker, broker.namespace
        self._write, self.disconnect = write, disconnect
        self._entities = {}  # link -> (topic,) or (topic, subscription)
        self._reply_links = {}
        self._events = Collector()
        self._connection = Connection()
        self._connection.collect(self._events)
        self._engine = Transport(Transport.SERVER)
        self._engine.sasl().allowed_mechs("ANONYMOUS")
        self._engine.bind(self._connection)
        broker.peers.add(self)
        self.namespace.counts["connections_made"] += 1

    def feed(self, data):
        while data and (room := self._engine.capacity()) > 0:
            self._engine.push(data[:room])
            data = data[room:]
            while event := self._events.peek():
                if handle := self._HANDLERS.get(event.type):
                    handle(self, event)
                self._events.pop()
            self.flush()

    def flush(self):
        while (size := self._engine.pending()) > 0:
            self._write(self._engine.peek(size))
            self._engine.pop(size)

    def lost(self):
        self.broker.peers.discard(self)
        self.forget_links()
        self._engine.unbind()
        self._events.release()

    def forget_links(self):
        for link in list(self._entities):
            self._forget(link)

    def close(self):
        self.forget_links()
        self._connection.close()
        self.flush()

    def detach(self, condition, chosen):
        for link, entity in list(self._entities.items()):
            if chosen(entity):
                self._forget(link)
                link.condition = condition
                link.close()
        self.flush()

    def _forget(self, link):
        self.broker.receivers.get(self._entities.pop(link, None), {}).pop(link, None)

    def _on_attach(self, event):
        link = event.link
        address = _address(link)
        entity = _entity(address)
        if "$" in address:
            if link.is_sender:
                self._reply_links[address] = link
        elif not self.namespace.has(*entity):
            link.source.type = link.target.type = link.source.UNSPECIFIED
            link.open()
            link.condition = NOT_FOUND
            link.close()
            return
        else:
            self._entities[link] = entity
            if link.is_sender:
                self.broker.receivers.setdefault(entity, {})[link] = self
                self.namespace.subscription(*entity).accessed = self.namespace.now()
        link.source.copy(link.remote_source)
        link.target.copy(link.remote_target)
        link.snd_settle_mode = link.remote_snd_settle_mode
        link.max_message_size = 256 * 1024
        link.open()
        if link.is_receiver:
            link.flow(1000)

    def _on_detach(self, event):
        self._forget(event.link)
        event.link.close()

    def _on_flow(self, event):
        if event.link.is_sender and (entity := self._entities.get(event.link)):
            self.broker.deliver(entity)

    def _on_delivery(self, event):
        delivery, link = event.delivery, event.link
        if not delivery.readable or delivery.partial:
            return
        message = Message()
        message.decode(link.recv(delivery.pending))
        link.advance()
        link.flow(1)
        outcome = Delivery.ACCEPTED
        if entity := self._entities.get(link):
            if self.namespace.is_busy_for("sends"):
                delivery.local.condition = SERVER_BUSY
                outcome = Delivery.REJECTED
            else:
                self._publish(entity[0], message)
        elif "$" in (address := _address(link)):
            self._answer(address, message)
        else:
            return  # The link was detached first, so the message is lost.
        delivery.update(outcome)
        delivery.settle()

    def _publish(self, topic, message):
        message.annotations = {
            symbol("x-opt-sequence-number"): self.namespace.counts["sends"] + 1,
            symbol("x-opt-enqueued-time"): timestamp(self.namespace.now() * 1000),
        }
        for name in self.namespace.publish(topic, message.subject, message.ttl, message.encode()):
            self.broker.deliver((topic, name))

    def _answer(self, address, request):
        if address == "$cbs":
            status = 202 if self.namespace.admits(request.body) else 401
            text = "Accepted" if status == 202 else "InvalidSignature: The token is invalid."
            properties = {"status-code": int32(status), "status-description": text}
            reply = Message(properties=properties)
        else:
            reply = self._peek(self.namespace.subscription(*_entity(address)))
        reply.correlation_id = request.id
        _transfer(self._reply_links[address], reply.encode())

    def _peek(self, subscription):
        self.namespace.counts["peeks"] += 1
        if subscription is None:
            missing = {"statusCode": int32(404), "errorCondition": symbol(NOT_FOUND.name)}
            return Message(properties=missing)
        if not subscription.messages:
            return Message(properties={"statusCode": int32(204)})
        oldest = {"message": subscription.messages[0][1]}
        return Message({"messages": [oldest]}, properties={"statusCode": int32(200)})

    _HANDLERS = {  # noqa: RUF012
        Event.CONNECTION_REMOTE_OPEN: lambda self, event: event.connection.open(),
        Event.CONNECTION_REMOTE_CLOSE: lambda self, event: self.close(),
        Event.SESSION_REMOTE_OPEN: lambda self, event: event.session.open(),
        Event.SESSION_REMOTE_CLOSE: lambda self, event: event.session.close(),
        Event.LINK_REMOTE_OPEN: _on_attach,
        Event.LINK_REMOTE_CLOSE: _on_detach,
        Event.LINK_REMOTE_DETACH: _on_detach,
        Event.LINK_FLOW: _on_flow,
        Event.DELIVERY: _on_delivery,
    }


def _address(link):
    return (link.remote_source if link.is_sender else link.remote_target).address


def _entity(address):
    path = urlsplit(address).path.lower().removesuffix("/$management")
    return tuple(path.strip("/").split("/subscriptions/"))


def _transfer(link, encoded):
    delivery = link.delivery(link.delivery_tag())
    link.stream(encoded)
    link.advance()
    delivery.settle()
