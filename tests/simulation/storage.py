"""One process's way to `MemoryStorage`, over the network and under the ledger's eye."""

from pubsub import wire
from pubsub.stores.base import Message
from tests.simulation.scenario import LONGEST_RETRY


def _at_once(call):
    """The memory store yields only to be polite, so its calls can be run to their end."""
    try:
        while True:
            call.send(None)
    except StopIteration as end:
        return end.value


def _names_in(text):
    return wire.decode(Message("", text, "", 0, 0)).ids


class FaultyStorage:
    """Both the `Storage` and its `QueueStore`. `on_request(verb, queue)` hears of each request."""

    def __init__(self, memory, network, ledger, process, on_request):
        self.account = memory.account
        self._store, self._blobs = memory.connect()
        self._network, self._ledger, self._process = network, ledger, process
        self._on_request = on_request

    def connect(self, *, create=True):
        return self, _FaultyBlobs(self._blobs, self._request)

    async def create(self, queue):
        await self._request("create", queue, lambda: (_at_once(self._store.create(queue)), "done"))

    async def put(self, queue, text, delay=0):
        def effect():
            message_id = _at_once(self._store.put(queue, text, delay))
            pack = wire.decode(Message("", text, "", 0, 0))
            self._ledger.stored(queue, message_id, pack)
            return message_id, f"#{message_id} {pack.ids} hidden for {delay} s"

        return await self._request("put", queue, effect)

    async def lease(self, queue, limit, seconds):
        def effect():
            messages = _at_once(self._store.lease(queue, limit, seconds))
            for message in messages:
                self._ledger.leased(message.id, self._process)
            return messages, " ".join(f"#{message.id}" for message in messages) or "nothing"

        return await self._request("lease", queue, effect)

    async def update(self, queue, message_id, receipt, seconds, text=None):
        def effect():
            fresh = _at_once(self._store.update(queue, message_id, receipt, seconds, text))
            names = text and _names_in(text)
            self._ledger.updated(message_id, names, released=seconds <= LONGEST_RETRY)
            return fresh, f"{names or 'unchanged'}, hidden for {seconds} s"

        return await self._request(f"update #{message_id} in", queue, effect)

    async def delete(self, queue, message_id, receipt):
        def effect():
            _at_once(self._store.delete(queue, message_id, receipt))
            self._ledger.updated(message_id, [], released=True)
            return None, "done"

        await self._request(f"delete #{message_id} in", queue, effect)

    async def count(self, queue):
        def effect():
            count = _at_once(self._store.count(queue))
            if self._network.strikes("high count", self._process):
                return count + 2, f"{count + 2}, which is too high"
            return count, count

        return await self._request("count", queue, effect)

    async def peek(self, queue, limit):
        def effect():
            messages = _at_once(self._store.peek(queue, limit))
            return messages, len(messages)

        return await self._request("peek", queue, effect)

    async def close(self):
        """There is no connection to close."""

    def _request(self, verb, queue, effect):
        self._on_request(verb, queue)
        return self._network.request(self._process, f"{verb} {queue}", effect)


class _FaultyBlobs:
    def __init__(self, blobs, request):
        self._blobs, self._request = blobs, request

    async def put(self, name, data):
        await self._call("put", name, data)

    async def get(self, name):
        return await self._call("get", name)

    async def delete(self, name):
        await self._call("delete", name)

    async def close(self):
        """There is no connection to close."""

    def _call(self, verb, name, *data):
        def effect():
            return _at_once(getattr(self._blobs, verb)(name, *data)), "done"

        return self._request(f"{verb} blob of", name.partition("/")[0], effect)
