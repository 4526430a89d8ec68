"""The queue store sends what the SDK's client would, and reads from an answer what it would."""

from types import SimpleNamespace

import pytest
from aiohttp import web
from azure.core.exceptions import HttpResponseError
from azure.storage.queue.aio import QueueClient

from pubsub.stores.azure import AzureStorage
from pubsub.stores.azure.transport import API_VERSION
from tests.support.azurite import connection_string
from triggers.errors import ConfigurationError

TEXT = " <a href=\"é\">&amp; ]]> '😀'\n\t"
RECEIPT = "AgAA+AAM/AAA&= %2B=="
_UNSIGNED_HEADERS = ("accept", "accept-encoding", "user-agent")
_HEADERS_THAT_VARY = ("x-ms-client-request-id", "x-ms-date", "authorization")


async def first_page(client):
    return await anext(client.receive_messages(messages_per_page=7, visibility_timeout=9).by_page())


CALLS = {
    "create": (lambda store, q: store.create(q), lambda sdk: sdk.create_queue()),
    "drop": (lambda store, q: store.drop(q), lambda sdk: sdk.delete_queue()),
    "clear": (lambda store, q: store.clear(q), lambda sdk: sdk.clear_messages(timeout=5)),
    "count": (lambda store, q: store.count(q), lambda sdk: sdk.get_queue_properties()),
    "peek": (lambda store, q: store.peek(q, 7), lambda sdk: sdk.peek_messages(7)),
    "lease": (lambda store, q: store.lease(q, 7, 9), first_page),
    "put": (
        lambda store, q: store.put(q, TEXT),
        lambda sdk: sdk.send_message(TEXT, time_to_live=-1, timeout=5),
    ),
    "delayed put": (
        lambda store, q: store.put(q, TEXT, 9),
        lambda sdk: sdk.send_message(TEXT, visibility_timeout=9, time_to_live=-1, timeout=5),
    ),
    "renew": (
        lambda store, q: store.update(q, "an-id", RECEIPT, 0),
        lambda sdk: sdk.update_message("an-id", RECEIPT, visibility_timeout=0),
    ),
    "rewrite": (
        lambda store, q: store.update(q, "an-id", RECEIPT, 9, TEXT),
        lambda sdk: sdk.update_message("an-id", RECEIPT, TEXT, visibility_timeout=9),
    ),
    "delete": (
        lambda store, q: store.delete(q, "an-id", RECEIPT),
        lambda sdk: sdk.delete_message("an-id", RECEIPT),
    ),
}


@pytest.fixture
async def recorder():
    """A server that notes each request, and refuses it."""
    seen = []

    async def refuse(request):
        headers = {
            name.lower(): value
            for name, value in request.headers.items()
            if name.lower() not in _UNSIGNED_HEADERS + _HEADERS_THAT_VARY
        }
        path, _, query = request.raw_path.partition("?")
        seen.append((request.method, path, sorted(query.split("&")), headers, await request.read()))
        return web.Response(status=400)

    runner = web.ServerRunner(web.Server(refuse))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield SimpleNamespace(seen=seen, setting=connection_string(*[runner.addresses[0][1]] * 3))
    await runner.cleanup()


@pytest.mark.parametrize("name", CALLS)
async def test_each_request_is_the_one_that_the_sdk_sends(recorder, name):
    ours, theirs = CALLS[name]
    store, _ = AzureStorage.parse(recorder.setting).connect()
    with pytest.raises(ConfigurationError, match="400"):
        await ours(store, "jobs")
    await store.close()
    async with QueueClient.from_connection_string(
        recorder.setting, "jobs", api_version=API_VERSION
    ) as sdk:
        with pytest.raises(HttpResponseError):
            await theirs(sdk)
    sent, expected = recorder.seen
    assert sent == expected


async def test_a_message_is_read_as_the_sdk_reads_it(azurite, queue_name):
    store, _ = AzureStorage.parse(azurite.connection_string).connect()
    async with QueueClient.from_connection_string(
        azurite.connection_string, queue_name, api_version=API_VERSION
    ) as sdk:
        await sdk.create_queue()
        await sdk.send_message(TEXT, time_to_live=-1)
        [ours] = await store.lease(queue_name, 1, 60)
        await sdk.update_message(ours.id, ours.receipt, visibility_timeout=0)
        [theirs] = await sdk.peek_messages()
    await store.close()
    assert (ours.id, ours.text, ours.reads) == (theirs.id, theirs.content, theirs.dequeue_count)
    assert ours.inserted == theirs.inserted_on.timestamp()
