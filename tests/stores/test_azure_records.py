"""The Azure record store's requests, faults and clock, through a proxy to Azurite."""

import asyncio
import dataclasses
import logging
import time
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web
from azure.storage.queue import generate_account_sas

from pubsub.stores.azure import AzureStorage, records
from pubsub.stores.azure.account import EMULATOR_ACCOUNT, EMULATOR_KEY
from pubsub.stores.azure.clock import ServiceClock
from pubsub.stores.base import ABSENT, Row, Write
from triggers.errors import ConfigurationError, Throttled, Unavailable

ONE, TWO = [Write("a", b"a")], [Write("a", b"a"), Write("b", b"b")]


@pytest.fixture
async def connect(proxy, monkeypatch, queue_name):
    """Makes stores of a table that does not exist yet, with any of the storage's fields changed."""
    monkeypatch.setattr(records, "TABLE", queue_name)
    opened = []

    def connect(create=True, **changes):
        storage = dataclasses.replace(AzureStorage.parse(proxy.connection_string), **changes)
        opened.append(storage.connect_records(create=create))
        return opened[-1]

    yield connect
    for store in opened:
        await store.close()


def calls(store):
    return [
        lambda: store.get("p", "a"),
        lambda: store.scan("p", limit=1),
        lambda: store.commit("p", ONE),
        lambda: store.commit("p", TWO),
        lambda: store.commit("p", [Write("a", None)]),
    ]


def sas(services):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_account_sas(
        EMULATOR_ACCOUNT, EMULATOR_KEY, "sco", "rwdlacup", expiry, services=services
    )
    return {"key": None, "sas": token}


async def test_each_call_is_one_request_and_logs_nothing(connect, proxy, caplog):
    caplog.set_level(logging.INFO)
    await (store := connect()).create()
    for call in reversed(calls(store)):
        await call()
    assert proxy.counts() == {"table-create": 1, "table-get": 1, "table-scan": 1, "table-commit": 3}
    assert [record for record in caplog.records if record.name != "asyncio"] == []


async def test_deleting_many_missing_rows_costs_two_requests(connect, proxy):
    await (store := connect()).create()
    await store.commit("p", [Write(str(number), None) for number in range(100)])
    assert proxy.counts() == {"table-create": 1, "table-commit": 1, "table-scan": 1}


@pytest.mark.parametrize("first", range(5))
async def test_a_missing_table_is_made_only_if_that_is_allowed(connect, proxy, first):
    with pytest.raises(ConfigurationError, match=r"wakeq provision.*WAKEQ_RECORDS=none"):
        await calls(connect(create=False))[first]()
    assert proxy.counts()["table-create"] == 0
    await calls(connect())[first]()
    assert proxy.counts()["table-create"] == 1


@pytest.mark.parametrize("fault", ["500", "503", "reset-before", "reset-after"])
async def test_a_fault_is_reported_and_not_retried(connect, proxy, fault):
    store = connect()
    for call in calls(store):
        await store.create()  # Leaves a connection open.
        before = proxy.requests()
        proxy.fail(fault)
        with pytest.raises(Unavailable) as caught:
            await call()
        assert isinstance(caught.value, Throttled) == (fault == "503")
        assert proxy.requests() == before + 1
    assert bool(await store.get("p", "b")) == (fault == "reset-after")


async def test_a_sas_needs_the_table_service(connect):
    await (store := connect(**sas("bqt"))).commit("p", [Write("a", b"a", ABSENT)])
    await store.commit("p", TWO)
    assert len(await store.scan("p")) == 2
    for call in calls(connect(**sas("bq")))[:3]:
        with pytest.raises(
            ConfigurationError, match=r"Table services.*WAKEQ_RECORDS=none"
        ) as caught:
            await call()
        assert "sig=" not in "".join(traceback.format_exception(caught.value))


async def test_a_missing_endpoint_names_both_fixes(connect):
    with pytest.raises(ConfigurationError, match=r"TableEndpoint.*WAKEQ_RECORDS=none"):
        await connect(table_endpoint=None).get("p", "a")


async def test_a_scan_follows_empty_pages(connect):
    more = {"x-ms-continuation-NextPartitionKey": "p", "x-ms-continuation-NextRowKey": "a"}
    pages = [([], more), ([], more), ([{"RowKey": "a", "odata.etag": "1"}], more)]

    async def answer(request):
        rows, headers = pages.pop(0)
        return web.json_response({"value": rows}, headers=headers | {"x-ms-request-id": "1"})

    async with await asyncio.get_running_loop().create_server(
        web.Server(answer), "127.0.0.1", 0
    ) as server:
        store = connect(table_endpoint=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/a")
        assert await store.scan("p", limit=1) == [Row("a", b"", "1")]
        await store.close()


async def test_the_time_is_the_services_and_not_this_machines(connect, monkeypatch):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 300)
    store = connect()
    assert store.now() is None
    await store.create()
    started = true_time()
    await store.commit("p", ONE)
    took = true_time() - started
    assert store.now() == pytest.approx(true_time(), abs=took + 0.05)


def test_dates_in_whole_seconds_narrow_the_time_down_and_a_step_is_followed():
    clock = ServiceClock()
    for offset in (1000.87, -50.2):
        for sent in (10.0, 11.25, 12.5, 13.75, 14.1):
            clock.learn((sent + offset + 0.005) // 1, 1, sent, sent + 0.01)
        assert clock.now() - time.monotonic() == pytest.approx(offset, abs=0.15)
