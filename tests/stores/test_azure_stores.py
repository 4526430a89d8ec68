"""The Azure stores' requests, and what they make of faults, through a proxy to Azurite."""

import asyncio
import dataclasses
import logging
import re
import shutil
import subprocess
import sys
import time
import traceback
from datetime import UTC, datetime, timedelta
from pathlib import Path

import azure.storage.queue
import pytest
from azure.storage.queue import QueueClient, generate_account_sas

from pubsub.errors import BlobNotFound, StillClearing
from pubsub.stores.azure import AzureStorage
from pubsub.stores.azure.account import EMULATOR_ACCOUNT, EMULATOR_KEY
from pubsub.stores.azure.transport import API_VERSION
from tests.support.proxy import Proxy
from tests.support.waiting import until
from triggers.errors import ConfigurationError, Throttled, Unavailable


@pytest.fixture
async def connect(proxy):
    """Makes stores behind the proxy, with any of the storage's fields changed."""
    opened = []

    def connect(create=True, **changes):
        storage = dataclasses.replace(AzureStorage.parse(proxy.connection_string), **changes)
        opened.extend(stores := storage.connect(create=create))
        return stores

    yield connect
    for store in opened:
        await store.close()


@pytest.fixture
async def store(connect, queue_name):
    queues, _ = connect()
    await queues.create(queue_name)
    return queues


@pytest.fixture
def blob_name(queue_name):
    return f"{queue_name}/{'0' * 32}"


def sdk_client(azurite, queue):
    return QueueClient.from_connection_string(
        azurite.connection_string, queue, api_version=API_VERSION
    )


def sas(lifetime):
    expiry = datetime.now(UTC) + lifetime
    return generate_account_sas(
        EMULATOR_ACCOUNT, EMULATOR_KEY, "sco", "rwdlacup", expiry, services="bq"
    )


async def test_each_call_is_one_request_and_logs_nothing(
    connect, proxy, queue_name, blob_name, caplog
):
    caplog.set_level(logging.INFO)
    store, blobs = connect()
    await store.create(queue_name)
    await asyncio.gather(*(store.put(queue_name, "text") for _ in range(3)))
    await store.peek(queue_name, 32)
    message, *_ = await store.lease(queue_name, 32, 60)
    receipt = await store.update(queue_name, message.id, message.receipt, 60)
    await store.delete(queue_name, message.id, receipt)
    await store.count(queue_name)
    await store.clear(queue_name)
    await store.drop(queue_name)
    await blobs.create()
    await blobs.put(blob_name, b"data")
    await blobs.get(blob_name)
    assert len([blob async for blob in blobs.scan(queue_name)]) == 1
    await blobs.delete(blob_name)
    once = ["create", "peek", "lease", "update", "delete", "count", "clear", "drop"]
    once += [f"blob-{operation}" for operation in ("create", "put", "get", "scan", "delete")]
    assert proxy.counts() == {"put": 3} | dict.fromkeys(once, 1)
    assert [record for record in caplog.records if record.name != "asyncio"] == []


async def test_messages_never_expire(store, azurite, queue_name):
    await store.put(queue_name, "text")
    with sdk_client(azurite, queue_name) as client:
        assert client.peek_messages()[0].expires_on.year == 9999


async def test_an_expiry_is_measured_by_the_services_clock(store, azurite, queue_name, monkeypatch):
    with sdk_client(azurite, queue_name) as client:
        client.send_message("text", time_to_live=100)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 300)
    peeked, leased = await store.peek(queue_name, 1) + await store.lease(queue_name, 1, 5)
    assert 70 < leased.expires_in <= peeked.expires_in < 100


async def test_a_clear_that_ran_out_of_time_says_that_there_is_more(store, proxy, queue_name):
    await store.put(queue_name, "text")
    proxy.clear_slowly(1)
    with pytest.raises(StillClearing, match=queue_name):
        await store.clear(queue_name)
    await store.clear(queue_name)
    assert await store.count(queue_name) == 0
    proxy.refuse(500, "OperationTimedOut")
    with pytest.raises(Unavailable) as caught:
        await store.drop(queue_name)
    assert type(caught.value) is Unavailable


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("500", Unavailable),
        ("503", Throttled),
        ("reset-before", Unavailable),
        ("reset-after", Unavailable),
    ],
)
async def test_a_fault_is_reported_and_not_retried(
    connect, proxy, queue_name, blob_name, fault, error
):
    store, blobs = connect()
    await store.create(queue_name)
    for call in [
        lambda: store.put(queue_name, "text"),
        lambda: store.lease(queue_name, 1, 60),
        lambda: blobs.put(blob_name, b"data"),
        lambda: blobs.get(blob_name),
    ]:
        await asyncio.gather(store.count(queue_name), blobs.create())  # Leaves connections open.
        before = proxy.requests()
        proxy.fail(fault, 1)
        with pytest.raises(error) as caught:
            await call()
        assert type(caught.value) is error
        assert proxy.requests() == before + 1
    assert await store.count(queue_name) == (fault == "reset-after")


async def test_a_renewal_that_hangs_is_given_up_inside_the_lease(store, proxy, queue_name):
    proxy.fail("hang", 1)
    with pytest.raises(Unavailable, match="within 2 seconds"):
        await store.update(queue_name, "id", "receipt", 6)
    assert await store.count(queue_name) == 0


async def test_a_queue_that_is_being_deleted_is_unavailable_for_now(store, proxy, queue_name):
    proxy.refuse(409, "QueueBeingDeleted")
    with pytest.raises(Unavailable, match="QueueBeingDeleted"):
        await store.create(queue_name)


async def test_a_queue_that_someone_else_made_with_metadata_is_used(connect, azurite, queue_name):
    with sdk_client(azurite, queue_name) as client:
        client.create_queue(metadata={"owner": "billing"})
    store, _ = connect()
    await store.create(queue_name)
    assert await store.count(queue_name) == 0


async def test_a_rate_limit_throttles_only_its_own_queue(store, proxy, queue_name):
    await store.create(other := f"{queue_name}-other")
    proxy.limit(2)
    with pytest.raises(Throttled):
        for _ in range(100):
            await store.put(queue_name, "text")
    assert await store.put(other, "text")


async def test_a_hundred_requests_can_be_under_way_at_once(azurite, queue_name):
    with Proxy(azurite, delay=60) as slow:
        store, _ = AzureStorage.parse(slow.connection_string).connect()
        puts = [asyncio.create_task(store.put(queue_name, "text")) for _ in range(128)]
        await until(lambda: slow.requests() == 128)
        assert not any(put.done() for put in puts)
    await asyncio.gather(*puts, return_exceptions=True)
    await store.close()


async def test_a_sas_reaches_queues_and_blobs(connect, queue_name, blob_name):
    store, blobs = connect(key=None, sas=sas(timedelta(hours=1)))
    await store.create(queue_name)
    await store.put(queue_name, "text")
    (message,) = await store.lease(queue_name, 1, 60)
    await store.delete(queue_name, message.id, message.receipt)
    await blobs.put(blob_name, b"data")
    assert (message.text, await blobs.get(blob_name)) == ("text", b"data")


@pytest.mark.parametrize("wrong", ["key", "sas", "port"])
async def test_a_wrong_setting_is_named_and_no_secret_is(
    connect, proxy, queue_name, blob_name, wrong
):
    expired = {"key": None, "sas": sas(-timedelta(hours=1))}
    changes, error, fix = {
        "key": ({"key": "d3Jvbmc="}, ConfigurationError, "AccountKey"),
        "sas": (expired, ConfigurationError, "SAS has expired"),
        "port": (expired, Unavailable, "127.0.0.1"),
    }[wrong]
    store, blobs = connect(**changes)
    if wrong == "port":
        proxy.process.kill()
        proxy.process.wait()
    for call in (lambda: store.count(queue_name), lambda: blobs.put(blob_name, b"data")):
        with pytest.raises(error, match=fix) as caught:
            await call()
        told = "".join(traceback.format_exception(caught.value))
        assert "sig=" not in told and "d3Jvbmc" not in told


async def test_a_missing_container_is_made_only_if_that_is_allowed(connect, proxy, blob_name):
    _, limited = connect(create=False)
    proxy.refuse(404, "ContainerNotFound", times=4)
    with pytest.raises(ConfigurationError, match="wakeq provision"):
        await limited.put(blob_name, b"data")
    with pytest.raises(BlobNotFound):
        await limited.get(blob_name)
    await limited.delete(blob_name)
    assert proxy.counts()["blob-create"] == 0
    await connect()[1].put(blob_name, b"data")
    assert proxy.counts()["blob-create"] == 1


async def test_a_large_item_with_no_blob_endpoint_names_the_fix(connect, blob_name):
    with pytest.raises(ConfigurationError, match="BlobEndpoint"):
        await connect(blob_endpoint=None)[1].put(blob_name, b"data")


async def test_proxy_variables_are_honoured_as_they_were_at_connection(
    connect, store, queue_name, monkeypatch
):
    seen = []

    async def refuse(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 3\r\n\r\nbad")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        proxied, _ = connect()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        exempt, _ = connect()
        assert await exempt.count(queue_name) == 0
        with pytest.raises(Unavailable, match="502"):
            await proxied.count(queue_name)
    (request,) = seen
    assert request.startswith(b"GET http://127.0.0.1:")


def test_an_sdk_that_renamed_a_private_part_is_refused_at_connect(tmp_path):
    original = Path(azure.storage.queue.__file__).parent
    for path in shutil.copytree(original, tmp_path / "queue").rglob("*.py"):
        path.write_text(re.sub(r"\b_credential_policy\b", "_renamed", path.read_text()))
    program = f"""
import azure.storage
azure.storage.__path__ = [{str(tmp_path)!r}]
from pubsub.stores.azure import AzureStorage
AzureStorage.parse("UseDevelopmentStorage=true").connect()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ConfigurationError: The installed azure-storage-queue has changed" in ended.stderr


def test_the_sdks_make_no_spans_where_tracing_is_on(azurite, queue_name, blob_name):
    program = f"""
import asyncio
from azure.core.settings import settings
from azure.storage.queue import QueueClient
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pubsub.stores.azure import AzureStorage
from pubsub.stores.base import Write

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
settings.tracing_enabled = True
setting, queue = {azurite.connection_string!r}, {queue_name!r}

async def main():
    storage = AzureStorage.parse(setting)
    (store, blobs), records = storage.connect(), storage.connect_records()
    await store.create(queue)
    await store.lease(queue, 1, 5), await store.peek(queue, 1), await store.count(queue)
    await blobs.put({blob_name!r}, b"data"), await blobs.get({blob_name!r})
    await records.commit(queue, [Write("a", b""), Write("b", b"")])
    await records.get(queue, "a"), await records.scan(queue)
    await store.close(), await blobs.close(), await records.close()

asyncio.run(main())
assert [span.name for span in spans.get_finished_spans()] == []
QueueClient.from_connection_string(setting, queue, api_version={API_VERSION!r}).peek_messages()
assert spans.get_finished_spans(), "the user's own calls are still traced"
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_each_sdk_is_imported_only_when_it_is_needed():
    program = """
import sys
from pubsub.stores.azure import AzureStorage
storage = AzureStorage.parse("UseDevelopmentStorage=true")
assert "azure.storage.queue" not in sys.modules
storage.connect()
storage.connect_records()
assert not {"azure.storage.blob", "azure.data.tables"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
