"""The AMQP side: tokens, sends, deliveries and peeks, on Proton's engine with no I/O of its own."""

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

from tests.support.standin.keys import BadToken, entity_path

BUSY = "The request was terminated because the namespace is being throttled. Error code : 50009."
# The SDK cannot read a rejection that has no info.
INFO = {symbol("tracking-id"): "0"}
SERVER_BUSY = Condition("com.microsoft:server-busy", BUSY, INFO)
TOPIC_FULL = Condition(
    "amqp:resource-limit-exceeded",
    "The maximum entity size has been reached or exceeded for Topic.",
    INFO,
)
UNAUTHORIZED = Condition("amqp:unauthorized-access", "The token lacks a claim, or has expired.")
NOT_FOUND = Condition("amqp:not-found", "The messaging entity could not be found.")
IDLE = Condition("amqp:link:detach-forced", "The link was idle for too long.")
TOKEN_CONDITIONS = {
    401: "com.microsoft:auth-failed",
    404: NOT_FOUND.name,
    500: "amqp:internal-error",
    503: SERVER_BUSY.name,
}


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
                expiry, encoded = subscription.take()
                if expiry > self.namespace.now():
                    self.namespace.counts["deliveries"] += 1
                    self.namespace.spend(1)
                    _transfer(link, encoded)
            peer.flush()

    def detach_deleted(self):
        for peer in self.peers:
            peer.detach(NOT_FOUND, lambda entity: not self.namespace.has(*entity))

    def detach_expired(self):
        for peer in self.peers:
            peer.detach(UNAUTHORIZED, lambda entity, peer=peer: not peer.may_use(entity))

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
        self._grants = {}  # The latest for each entity.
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

    def may_use(self, entity):
        right = "Send" if len(entity) == 1 else "Listen"
        return any(grant.allows(right, entity) for grant in self._grants.values())

    def _forget(self, link):
        self.broker.receivers.get(self._entities.pop(link, None), {}).pop(link, None)

    def _on_attach(self, event):
        link = event.link
        address = _address(link)
        entity = entity_path(address)
        if "$" in address:
            if link.is_sender:
                self._reply_links[address] = link
        elif not (self.may_use(entity) and self.namespace.has(*entity)):
            link.source.type = link.target.type = link.source.UNSPECIFIED
            link.open()
            link.condition = NOT_FOUND if self.may_use(entity) else UNAUTHORIZED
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
            elif self.namespace.size(entity[0]) >= self.namespace.max_topic_bytes:
                delivery.local.condition = TOPIC_FULL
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
            status, text = self._put_token(request.body, request.properties["name"])
            reply = Message(properties={"status-code": int32(status), "status-description": text})
            if status in TOKEN_CONDITIONS:
                reply.properties["error-condition"] = symbol(TOKEN_CONDITIONS[status])
        else:
            reply = self._peek(self.namespace.subscription(*entity_path(address)))
        reply.correlation_id = request.id
        _transfer(self._reply_links[address], reply.encode())

    def _put_token(self, token, audience):
        if self.namespace.token_failures:
            return self.namespace.token_failures.popleft(), "The token could not be checked."
        try:
            grant = self.namespace.grant(token, audience)
        except BadToken as refusal:
            return 401, str(refusal)
        if grant.path and not self.namespace.has(*grant.path):
            return 404, NOT_FOUND.description
        self._grants[grant.path] = grant
        return 202, "Accepted"

    def _peek(self, subscription):
        self.namespace.counts["peeks"] += 1
        if self.namespace.is_busy_for("peeks"):
            return _failure(503, SERVER_BUSY)
        if subscription is None:
            return _failure(404, NOT_FOUND)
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


def _failure(status, condition):
    return Message(
        properties={
            "statusCode": int32(status),
            "statusDescription": condition.description,
            "errorCondition": symbol(condition.name),
        }
    )


def _transfer(link, encoded):
    delivery = link.delivery(link.delivery_tag())
    link.stream(encoded)
    link.advance()
    delivery.settle()
