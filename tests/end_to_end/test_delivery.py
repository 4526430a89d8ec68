"""Items go from one process to another, and the listener sleeps in between."""

import asyncio
import random
import time

import psutil
import pytest

from pubsub import Publisher
from pubsub.settings import read_settings
from tests.end_to_end import programs
from tests.end_to_end.conftest import FULL_SIZE
from tests.end_to_end.samples import digest, records
from tests.support.waiting import wait_until


def blobs_of(queue):
    async def scan():
        store, blobs = read_settings().storage.connect()
        try:
            return [blob.name async for blob in blobs.scan(queue.name)]
        finally:
            await store.close()
            await blobs.close()

    return asyncio.run(scan())


def test_100_000_varied_records_each_come_out_equal_and_once(env, processes, queue, admin):
    listener = processes.start(programs.listen_for_records, queue=queue.name)
    publisher = processes.start(programs.publish_records, queue=queue.name, count=100_000)
    expected = [[item.n, digest(item)] for item in records(100_000)]
    assert publisher.succeed().records("stored") == [100_000]
    listener.wait_for("done", 100_000)
    assert sorted(listener.stop().records("done")) == expected
    depth = admin.depth(queue)
    assert (depth.messages, depth.dead_letters) == (0, 0)


def test_the_local_bus_wakes_a_listener_of_azure_storage(
    azurite, monkeypatch, tmp_path, listen, queue
):
    monkeypatch.setenv("WAKEQ_STORAGE", azurite.connection_string)
    monkeypatch.setenv("WAKEQ_BUS", str(tmp_path / "bus"))
    listener = listen().wait_asleep()
    with Publisher() as publisher:
        publisher.publish(queue, {"n": 1})
    assert listener.wait_for("done") == [1]
    assert listener.wait_asleep().state()["triggers"] == 1


def test_with_no_bus_one_worker_polls(env, monkeypatch, listen, queue):
    monkeypatch.setenv("WAKEQ_BUS", "none")
    listener = listen(app={"max_interval": 0.1})
    wait_until(lambda: listener.state()["requests"] > 5)
    with Publisher() as publisher:
        publisher.publish_many(queue, ({"n": n} for n in range(100)), pack=False)
    assert sorted(listener.wait_for("done", 100)) == list(range(100))
    requests = listener.state()["requests"]
    wait_until(lambda: (s := listener.state())["active_workers"] == 1 and not s["held"])
    wait_until(lambda: listener.state()["requests"] > requests + 5)
    state = listener.state()
    assert (state["link"], state["active_workers"], state["triggers"]) == ("none", 1, 0)


@pytest.mark.timeout(240)
def test_a_sleeping_listener_makes_no_request_and_keeps_no_threads(
    azure, proxy, listen, publisher, queue
):
    listener = listen(cover=None) if FULL_SIZE else listen()
    process = psutil.Process(listener.wait_asleep().process.pid)
    publisher.publish_many(queue, ({"n": n} for n in range(100)))
    listener.wait_for("done", 100)
    listener.wait_asleep()
    requests = proxy.requests()
    wait_until(lambda: process.num_threads() <= 2)
    quiet, cpu = 60 if FULL_SIZE else 3, sum(process.cpu_times()[:2])
    time.sleep(quiet)  # There is no event to wait for: nothing must happen.
    cpu = sum(process.cpu_times()[:2]) - cpu
    print(f"In {quiet} s asleep: {cpu / quiet:.3%} CPU, {process.num_threads()} threads")
    assert proxy.requests() == requests
    assert process.num_threads() <= 2
    assert listener.state()["active_workers"] == 0
    publisher.publish(queue, {"n": 100})
    assert listener.wait_for("done", 101)[-1] == 100


def test_a_large_item_keeps_its_blob_until_it_has_been_handled(
    env, listen, publisher, admin, queue
):
    payload = random.Random(0).randbytes(50_000_000 if FULL_SIZE else 5_000_000).hex()
    failing = listen(max_attempts=2, retry_delay=0)
    item_id = publisher.publish(queue, {"n": 1, "payload": payload, "failures": 2})
    (blob,) = blobs_of(queue)
    failing.wait_for("dead")
    assert failing.stop().records("started") == [1, 1]
    (letter,) = admin.dead_letters(queue, [item_id])
    assert digest(queue.codec.decode(letter.body)["payload"]) == digest(payload)
    assert blobs_of(queue) == [blob]

    patient = listen(max_attempts=3, retry_delay=0)
    assert admin.redrive(queue) == 1
    assert patient.wait_for("payload") == [digest(payload)]
    patient.stop()
    assert blobs_of(queue) == []
    assert admin.depth(queue).messages == 0
