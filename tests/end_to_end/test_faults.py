"""Passing faults are survived; permanent ones end the process with their fix and without a key."""

import asyncio
import base64
import os

import pytest

from pubsub.settings import read_settings
from pubsub.stores.azure.account import EMULATOR_KEY
from tests.end_to_end import programs
from tests.support.standin.keys import KEY
from tests.support.waiting import wait_until

WRONG_KEY = base64.b64encode(b"a key that was rotated last week").decode()


def drop(queue):
    async def drop_it():
        store, blobs = read_settings().storage.connect()
        await store.drop(queue.name)
        await store.close()
        await blobs.close()

    asyncio.run(drop_it())


def test_storage_faults_on_every_operation_lose_nothing(
    azure, proxy, listen, publisher, admin, queue, monkeypatch
):
    monkeypatch.setattr("pubsub.sender.MAX_COVER", 1)  # What a failed put asks for.
    listener = listen(lease=2, retry_delay=0).wait_asleep()
    kinds = ["500", "503", "reset-before", "reset-after"]
    operations = ["put", "lease", "update", "delete", "count"]
    for operation in operations:
        for kind in kinds:
            proxy.fail(kind, operation=operation)
    proxy.fail("hang", operation="update")
    publisher.publish_many(queue, ({"n": n, "failures": n % 2} for n in range(20)), pack=False)
    wait_until(lambda: set(listener.records("done")) == set(range(20)), 90)
    listener.wait_asleep()
    assert proxy.faults() == dict.fromkeys(kinds, len(operations)) | {"hang": 1}
    depth = admin.depth(queue)
    assert (depth.messages, depth.dead_letters) == (0, 0)
    listener.stop()


def test_a_queue_that_is_deleted_under_a_handler_is_made_again(env, listen, publisher, queue, gate):
    listener = listen()
    publisher.publish(queue, {"n": 1, "until": str(gate)})
    listener.wait_for("started")
    drop(queue)
    gate.touch()
    assert listener.wait_asleep().state()["lost_leases"] == 1
    drop(queue)
    publisher.publish(queue, {"n": 2})
    assert listener.wait_for("done", 2) == [1, 2]


@pytest.fixture
def fails_naming(processes, listen, queue):
    """Checks a listener and a publisher, each logging at DEBUG."""

    def check(fix, **options):
        options["level"] = "DEBUG"
        publisher = processes.start(programs.publish_one, queue=queue.name, **options)
        for child in (listen(**options), publisher):
            assert child.wait() == 1
            assert fix in child.log.rpartition("Traceback")[2]
            for secret in (KEY[:20], EMULATOR_KEY[:20], WRONG_KEY[:20], "sig=", "SharedKey "):
                assert secret not in child.log

    return check


def test_a_wrong_storage_key_is_named(azure, monkeypatch, fails_naming):
    monkeypatch.setenv(
        "WAKEQ_STORAGE", os.environ["WAKEQ_STORAGE"].replace(EMULATOR_KEY, WRONG_KEY)
    )
    fails_naming("Check AccountName and AccountKey")


def test_a_wrong_bus_key_is_named(azure, monkeypatch, fails_naming):
    monkeypatch.setenv("WAKEQ_BUS", os.environ["WAKEQ_BUS"].replace(KEY, WRONG_KEY))
    fails_naming("the key in WAKEQ_BUS")


def test_a_missing_role_is_named(azure, own_standin, fails_naming):
    own_standin.deny_management()
    fails_naming("the role Azure Service Bus Data Owner", by_token=True)


def test_the_basic_tier_is_named(azure, own_standin, fails_naming):
    own_standin.basic_tier()
    fails_naming("Basic tier, which has no topics. Move it to Standard")
