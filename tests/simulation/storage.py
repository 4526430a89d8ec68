"""The storage that all processes share, and each one's faulty way to it over the network."""

import functools
import math

from pubsub.errors import LeaseLost
from pubsub.stores.embedded import MemoryStorage

_SHOWN_TEXT = 160


def at_once(call):
    """The memory store yields only to be polite, so its calls can be run to their end."""
    try:
        while True:
            call.send(None)
    except StopIteration as end:
        return end.value


def _show(text):
    return repr(text[:_SHOWN_TEXT]) if text else "unchanged"


class StorageService:
    """`MemoryStorage`, with messages that expire. It tells `observer`, a `Family`, of changes.

    Its methods take effect at once, and give a result and a summary for the trace. The memory
    store cannot drop a message without a receipt, so an expired one goes when it is next read.
    """

    def __init__(self, loop, note):
        self._loop, self._note = loop, note
        self.memory, self.observer = MemoryStorage(), None
        self.queues, self.blobs = self.memory.connect()
        self._expiry_times = {}
        self._expired = {}
        """The queue of each expired message that the memory store still has."""

    @functools.cached_property
    def records(self):
        """Made on first use, since it needs the running loop."""
        return self.memory.connect_records()

    def put_expiring(self, queue, text, seconds):
        """Store a message as another producer would. Gives its id."""
        self.create(queue)
        message_id, summary = self.put(queue, text, 0)
        self._note(None, f"another producer puts {summary}, to expire in {seconds} s")
        self._expiry_times[message_id] = self._loop.now + seconds
        self._loop.outside(seconds, self._expire, queue, message_id)
        return message_id

    def create(self, queue):
        return at_once(self.queues.create(queue)), "done"

    def put(self, queue, text, delay):
        message_id = at_once(self.queues.put(queue, text, delay))
        self.observer.on_put(queue, message_id, text)
        return message_id, f"#{message_id} {_show(text)} hidden for {delay} s"

    def put_leased(self, queue, text, seconds, process):
        message = at_once(self.queues.put_leased(queue, text, seconds))
        self.observer.on_put(queue, message.id, text)
        self.observer.on_lease(process, message.id)
        return message, f"#{message.id} {_show(text)} leased for {seconds} s"

    def lease(self, queue, limit, seconds, process):
        messages = []
        while page := at_once(self.queues.lease(queue, limit - len(messages), seconds)):
            live = [message for message in page if message.id not in self._expired]
            for message in page:
                if self._expired.pop(message.id, None):
                    at_once(self.queues.delete(queue, message.id, message.receipt))
            messages += map(self._with_expiry, live)
            if len(live) == len(page):
                break
        for message in messages:
            self.observer.on_lease(process, message.id)
        return messages, " ".join(f"#{message.id}" for message in messages) or "nothing"

    def update(self, queue, message_id, receipt, seconds, text):
        """Like Azure, it may hide a message past its expiry."""
        self._refuse_if_expired(message_id)
        fresh = at_once(self.queues.update(queue, message_id, receipt, seconds, text))
        self.observer.on_update(message_id, seconds, text)
        return fresh, f"{_show(text)}, hidden for {seconds} s"

    def delete(self, queue, message_id, receipt):
        self._refuse_if_expired(message_id)
        at_once(self.queues.delete(queue, message_id, receipt))
        self._expiry_times.pop(message_id, None)
        self.observer.on_delete(message_id)
        return None, "done"

    def count(self, queue):
        count = at_once(self.queues.count(queue)) - list(self._expired.values()).count(queue)
        return count, count

    def peek(self, queue, limit):
        peeked = at_once(self.queues.peek(queue, limit))
        messages = [self._with_expiry(one) for one in peeked if one.id not in self._expired]
        return messages, len(messages)

    def commit(self, partition, writes, process):
        versions = at_once(self.records.commit(partition, writes))
        self.observer.on_commit(process, partition, writes)
        return versions, " ".join(f"{'-' if w.data is None else '+'}{w.key}" for w in writes)

    def _with_expiry(self, message):
        if message.id not in self._expiry_times:
            return message
        left = self._expiry_times[message.id] - self._loop.now
        return message._replace(expires_in=math.floor(left))

    def _expire(self, queue, message_id):
        if self._expiry_times.pop(message_id, None):
            self._expired[message_id] = queue
            self._note(None, f"#{message_id} expires")
            self.observer.on_expire(message_id)

    def _refuse_if_expired(self, message_id):
        if message_id in self._expired:
            raise LeaseLost("the message has expired")


class FaultyStorage:
    """One process's `Storage`. `on_request(process, verb, name)` hears of each request."""

    def __init__(self, service, network, process, on_request):
        self.account = service.memory.account
        self.service, self.network, self.process = service, network, process
        self._on_request = on_request

    def connect(self, *, create=True):
        return _FaultyQueues(self), _FaultyBlobs(self)

    def connect_records(self, *, create=True):
        return _FaultyRecords(self)

    def request(self, verb, name, effect):
        self._on_request(self.process, verb, name)
        return self.network.request(self.process, f"{verb} {name}", effect)


class _FaultyStore:
    def __init__(self, storage):
        self._service, self._process = storage.service, storage.process
        self._network, self._request = storage.network, storage.request

    async def close(self):
        """There is no connection to close."""


class _FaultyQueues(_FaultyStore):
    async def create(self, queue):
        await self._call("create", self._service.create, queue)

    async def put(self, queue, text, delay=0):
        return await self._call("put", self._service.put, queue, text, delay)

    async def put_leased(self, queue, text, seconds):
        put = self._service.put_leased
        return await self._call("put leased", put, queue, text, seconds, self._process)

    async def lease(self, queue, limit, seconds):
        lease = self._service.lease
        if self._network.strikes("short read", self._process):
            limit = 1
        messages = await self._call("lease", lease, queue, limit, seconds, self._process)
        for message in messages:
            self._service.observer.on_receive(self._process, message.id)
        return messages

    async def update(self, queue, message_id, receipt, seconds, text=None):
        verb, update = f"update #{message_id} in", self._service.update
        return await self._call(verb, update, queue, message_id, receipt, seconds, text)

    async def delete(self, queue, message_id, receipt):
        verb = f"delete #{message_id} in"
        await self._call(verb, self._service.delete, queue, message_id, receipt)

    async def count(self, queue):
        def count_high(queue):
            count, summary = self._service.count(queue)
            if self._network.strikes("high count", self._process):
                return count + 2, f"{count + 2}, which is too high"
            return count, summary

        return await self._call("count", count_high, queue)

    async def peek(self, queue, limit):
        return await self._call("peek", self._service.peek, queue, limit)

    def _call(self, verb, operation, queue, *args):
        return self._request(verb, queue, lambda: operation(queue, *args))


class _FaultyBlobs(_FaultyStore):
    async def put(self, name, data):
        await self._call("put", name, data)

    async def get(self, name):
        return await self._call("get", name)

    async def delete(self, name):
        await self._call("delete", name)

    def _call(self, verb, name, *data):
        def effect():
            return at_once(getattr(self._service.blobs, verb)(name, *data)), "done"

        return self._request(f"{verb} blob of", name.partition("/")[0], effect)


class _FaultyRecords(_FaultyStore):
    """Its requests are "records get", "records commit" and so on, for a fault's `only`."""

    _has_had_an_answer = False

    async def create(self):
        await self._call("create", "table", lambda: (at_once(self._records.create()), "done"))

    async def get(self, partition, key):
        def effect():
            row = at_once(self._records.get(partition, key))
            return row, f"{key} at version {row.version}" if row else f"no {key}"

        return await self._call("get", partition, effect)

    async def scan(self, partition, **bounds):
        def effect():
            rows = at_once(self._records.scan(partition, **bounds))
            return rows, " ".join(row.key for row in rows) or "nothing"

        return await self._call("scan", partition, effect)

    async def commit(self, partition, writes):
        effect = functools.partial(self._service.commit, partition, list(writes), self._process)
        return await self._call("commit", partition, effect)

    def now(self):
        """The time of storage, whatever this process's own clock says."""
        loop = self._network.loop
        return loop.epoch + loop.now if self._has_had_an_answer else None

    @property
    def _records(self):
        return self._service.records

    async def _call(self, verb, partition, effect):
        answer = await self._request(f"records {verb}", partition, effect)
        self._has_had_an_answer = True
        return answer
