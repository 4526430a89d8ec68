"""A bus that does the worst that `triggers.bus` allows, and no worse."""

import orjson

from triggers.bus import TRIGGER_LIFE

_NOTICE_AFTER = 5
_COSTLY_SHARE = 0.7


class Subscription:
    """Triggers are lost only while the link is broken, or when they expire in a pause."""

    def __init__(self, network, process, subjects, receiver):
        self._network, self._loop = network, network.loop
        self._process, self._subjects, self._receiver = process, subjects, receiver
        self.connected = False
        self._breaks = 0
        self.on_the_way = 0
        """Triggers, other than repeats, that have yet to arrive."""

    def connect(self, breaks=0):
        if breaks == self._breaks:
            self.connected = True
            self._tell("link up", self._receiver.on_link_up)

    def sever(self, duration, *, noticed):
        """If not `noticed` at once, a short break shows only as another link-up."""
        self.end()
        if noticed or duration > _NOTICE_AFTER:
            self._loop.outside(0 if noticed else _NOTICE_AFTER, self._report_down, self._breaks)
        self._loop.outside(duration, self.connect, self._breaks)

    def end(self):
        self.connected = False
        self._breaks += 1

    def offer(self, subject, body):
        if self.connected and (self._subjects is None or subject in self._subjects):
            network, trigger = self._network, (body, self._loop.now, self._breaks)
            late = network.strikes("late triggers", self._process)
            self.on_the_way += 1
            self._loop.outside(network.lag(late) * (3 if late else 1), self._arrive, 1, *trigger)
            if network.strikes("double triggers", self._process):
                self._loop.outside(network.lag(slow=True), self._arrive, 0, *trigger)

    def _report_down(self, breaks):
        if breaks == self._breaks:
            self._tell("link down", self._receiver.on_link_down, "simulated")

    def _tell(self, what, callback, *args):
        self._network.note(self._process, what)
        self._loop.call_soon(callback, *args, context=self._process.context)

    def _arrive(self, *trigger):
        self._loop.call_soon(self._deliver, *trigger, context=self._process.context)

    def _deliver(self, awaited, body, sent_at, breaks):
        self.on_the_way -= awaited
        lost = breaks != self._breaks or self._loop.now - sent_at > TRIGGER_LIFE
        verb = "misses" if lost else "hears"
        self._network.note(self._process, f"{verb} the trigger of {sent_at:.3f}")
        if not lost:
            self._receiver.on_message(body)


def _as_old(body):
    """Its cover is for every shard, whichever it names."""
    envelope = orjson.loads(body)
    event = envelope["event"]
    if event.pop("only_stored_on", False) and event["cover"]:
        del event["stored_on"][1:]
    return orjson.dumps(envelope)


class FaultyBus:
    """One process's `BusAddress` and `Bus`. `topic` maps processes to their subscriptions."""

    def __init__(self, network, topic, process, *, is_old=False):
        """A process that `is_old` sends triggers as versions before `only_stored_on` did."""
        self._network, self._topic, self._process, self._is_old = network, topic, process, is_old

    def connect(self):
        return self

    async def open(self):
        """There is nothing to open."""

    async def send(self, subject, body):
        body = _as_old(body) if self._is_old else body

        def effect():
            for process, subscription in self._topic.items():
                if process.alive:
                    subscription.offer(subject, body)
            event = orjson.loads(body)["event"]
            told = ("cover", "shards", "stored_on", "only_stored_on", "due_in", "due_until", "id")
            return None, ", ".join(f"{name} {event[name]}" for name in told if event.get(name))

        what = f"trigger for {subject.partition('/')[2]}"
        await self._network.request(self._process, what, effect, service="bus ")

    async def is_costly(self):
        """Scenarios' streams are slow, so only then do they get covers."""
        return self._network.rng.random() < _COSTLY_SHARE

    async def subscribe(self, subjects, receiver):
        network = self._network
        subscription = Subscription(network, self._process, subjects, receiver)
        self._topic[self._process] = subscription
        network.loop.outside(3 * network.lag(), subscription.connect)
        try:
            await network.loop.create_future()
        finally:
            subscription.end()

    async def close(self):
        """There is no connection to close."""
