"""The Service Bus bus while the service is well: entities, filters, identities and costs."""

import asyncio
import logging
import subprocess
import sys
import threading

import pytest
from azure.servicebus import ServiceBusMessage, ServiceBusReceiveMode
from azure.servicebus.aio import ServiceBusClient

from tests.support.standin import StubCredential
from tests.support.standin.rig import Rig
from triggers._runtime.pool import ThreadPool
from triggers.bus import MAX_EVENT_BYTES, TRIGGER_LIFE
from triggers.errors import ConfigurationError
from triggers.servicebus.settings import FEW_SUBSCRIPTIONS

DOOMED_LISTENER = """
import asyncio, os, sys
from triggers.servicebus import ServiceBusAddress

class Receiver:
    def on_link_up(self):
        os._exit(0)

asyncio.run(ServiceBusAddress(*sys.argv[1:]).connect().subscribe(["a"], Receiver()))
"""


class AsyncStubCredential:
    async def get_token(self, *scopes, **options):
        return StubCredential().get_token()


@pytest.fixture
async def rig(standin):
    async with Rig(standin) as made:
        yield made


def leave_a_dead_subscription(rig):
    arguments = [rig.standin.connection_string, rig.topic]
    subprocess.run([sys.executable, "-c", DOOMED_LISTENER, *arguments], check=True)


async def test_a_subscription_has_only_its_filters_from_link_up_until_it_is_removed(rig):
    subjects = ["acct/q", "event:<&'Ünï>"]
    receiver = await rig.listen(rig.bus(), subjects)
    [filters] = rig.stats().filters.values()
    assert sorted(filters) == subjects
    await receiver.end()
    assert rig.stats().subscriptions == {}


async def test_the_service_delivers_only_the_wanted_subjects(rig):
    bus = rig.bus()
    some, everything = await rig.listen(bus, ["a"]), await rig.listen(bus, None)
    await rig.listen(bus, [])
    before = rig.stats().deliveries
    await bus.send("b", b"other")
    await bus.send("a", b"wanted")
    assert await some.next() == b"wanted"
    assert [await everything.next(), await everything.next()] == [b"other", b"wanted"]
    assert rig.stats().deliveries - before == 3


async def test_only_the_sender_that_finds_no_topic_makes_a_management_call(rig):
    await rig.bus().open()
    first = rig.stats()
    await rig.bus().send("a", b"")
    assert rig.topic in first.topics
    assert rig.stats().management_calls == first.management_calls


async def test_sends_are_costly_once_the_topic_is_known_to_have_many_subscriptions(rig):
    for n in range(FEW_SUBSCRIPTIONS + 1):
        assert not await rig.bus().is_costly()
        await rig.listen(rig.bus(subscription=f"listener-{n}"))
    assert await rig.bus().is_costly()
    calls = rig.stats().management_calls
    assert not await rig.bus(create=False).is_costly()
    assert rig.stats().management_calls == calls


async def test_a_sender_that_may_not_count_subscriptions_takes_sends_to_be_cheap(own_standin):
    async with Rig(own_standin) as rig:
        await rig.bus().open()
        own_standin.throttle(1, management=True)
        assert await rig.bus().is_costly()
        own_standin.deny_management()
        assert not await rig.bus().is_costly()


async def test_concurrent_sends_share_one_connection_and_each_arrives_once(rig):
    bus = rig.bus()
    receiver = await rig.listen(bus)
    before = rig.stats().connections_made
    bodies = [b"%d" % n for n in range(200)] + [bytes(MAX_EVENT_BYTES)]
    await asyncio.gather(*(bus.send("a", body) for body in bodies))
    assert sorted([await receiver.next() for _ in bodies]) == sorted(bodies)
    assert rig.stats().connections_made - before == 1


async def test_triggers_are_short_lived_and_never_share_an_id(rig):
    await rig.address(subscription="spy").provision(None)
    bus = rig.bus()
    await bus.send("a", b"same")
    await bus.send("a", b"same")
    async with ServiceBusClient.from_connection_string(rig.standin.connection_string) as client:
        spy = client.get_subscription_receiver(
            rig.topic, "spy", receive_mode=ServiceBusReceiveMode.RECEIVE_AND_DELETE
        )
        first, second = [(await spy.receive_messages(1, 20))[0] for _ in range(2)]
    assert first.message_id != second.message_id
    assert first.time_to_live.total_seconds() == TRIGGER_LIFE


async def test_another_senders_empty_message_does_not_break_the_link(rig):
    bus = rig.bus()
    receiver = await rig.listen(bus, None)
    async with ServiceBusClient.from_connection_string(rig.standin.connection_string) as client:
        await client.get_topic_sender(rig.topic).send_messages(ServiceBusMessage(None))
    await bus.send("a", b"next")
    assert "down" not in await receiver.skip_to(b"next")


@pytest.mark.parametrize("websockets", [False, True])
@pytest.mark.parametrize("credential", [None, StubCredential(), AsyncStubCredential()])
async def test_each_identity_works_over_each_transport(rig, credential, websockets):
    before = rig.stats().websockets
    bus = rig.bus(credential and rig.standin.host, credential=credential, websockets=websockets)
    receiver = await rig.listen(bus)
    await bus.send("a", b"hello")
    assert await receiver.next() == b"hello"
    assert rig.stats().websockets - before == (2 if websockets else 0)


async def test_a_named_subscription_outlives_its_listener_and_any_idleness(rig):
    bus = rig.bus(subscription="Mine")
    await (await rig.listen(bus, ["a"])).end()
    rig.standin.skip_time(3600)
    await rig.listen(bus, ["b"])
    assert sorted(rig.stats().filters["mine"]) == ["a", "b"]


async def test_provisioning_again_leaves_exactly_the_new_filters(rig):
    address = rig.address(subscription="mine", create=False)
    for subjects, filters in [(["a", "b"], {"a", "b"}), (None, {None}), (["c"], {"c"})]:
        await address.provision(subjects)
        assert set(rig.stats().filters["mine"]) == filters


async def test_provisioning_with_no_name_makes_the_topic_alone(rig):
    await rig.address().provision(["a"])
    assert rig.topic in rig.stats().topics
    assert rig.stats().subscriptions == {}


async def test_a_named_subscription_that_takes_more_is_narrowed_by_its_listener(rig):
    await rig.address(subscription="wide").provision(None)
    bus = rig.bus(subscription="wide", create=False)
    receiver = await rig.listen(bus, ["a"])
    await bus.send("b", b"other")
    await bus.send("a", b"wanted")
    assert await receiver.next() == b"wanted"


async def test_create_false_says_that_listening_needs_a_named_subscription(rig):
    with pytest.raises(ConfigurationError, match="subscription="):
        await rig.subscribe(rig.bus(create=False)).task


async def test_create_false_names_the_missing_entity(rig):
    bus = rig.bus(create=False, subscription="mine")
    with pytest.raises(ConfigurationError, match=f"lacks the topic '{rig.topic}'.*create=False"):
        await bus.send("a", b"")
    await rig.address().provision(None)
    with pytest.raises(ConfigurationError, match="subscription 'mine'"):
        await rig.subscribe(bus).task


async def test_a_killed_listener_s_subscription_deletes_itself_with_its_triggers(rig):
    leave_a_dead_subscription(rig)
    await rig.bus().send("a", b"")
    assert list(rig.stats().subscriptions.values()) == [1]
    rig.standin.skip_time(301)
    assert rig.stats().subscriptions == {}


async def test_old_triggers_wait_in_an_unread_subscription_and_are_never_delivered(rig):
    await rig.address(subscription="mine").provision(["a"])
    bus = rig.bus(subscription="mine")
    await bus.send("a", b"old")
    rig.standin.skip_time(TRIGGER_LIFE + 1)
    assert rig.stats().subscriptions == {"mine": 1}
    receiver = await rig.listen(bus)
    await bus.send("a", b"new")
    assert await receiver.next() == b"new"


async def test_only_subscriptions_whose_messages_nobody_reads_are_reported_as_unread(rig):
    address, bus = rig.address(), rig.bus()
    assert await address.unread_subscriptions() == []  # There is no topic yet.
    await rig.address(subscription="forgotten").provision(["a"])
    await rig.address(subscription="empty").provision(["b"])
    await bus.send("a", b"")
    await bus.send("a", b"")
    assert await address.unread_subscriptions() == []  # Its listener may be starting.
    rig.standin.skip_time(301)
    assert await address.unread_subscriptions() == [("forgotten", 2)]
    await rig.listen(rig.bus(subscription="forgotten"))
    assert await address.unread_subscriptions() == []


async def test_only_a_dead_subscription_that_triggers_keep_alive_is_cleared_out(rig):
    bus = rig.bus()
    leave_a_dead_subscription(rig)
    [dead] = rig.stats().subscriptions
    await rig.address(subscription="wakeq-mine").provision(["a"])
    live = await rig.listen(rig.bus(timing={"cleanup_interval": 0.05}))
    spared = set(rig.stats().subscriptions) - {dead}
    for _ in range(4):
        assert dead in rig.stats().subscriptions
        await bus.send("a", b"")
        rig.standin.skip_time(80)
    await rig.until(lambda stats: dead not in stats.subscriptions)
    assert set(rig.stats().subscriptions) == spared
    assert len(spared) == 2
    assert live.reasons == []


async def test_proof_of_life_sends_nothing_and_keeps_the_link(rig):
    receiver = await rig.listen(rig.bus(timing={"quiet": 0.02}))
    before = rig.stats()
    await rig.until(lambda stats: stats.peeks >= before.peeks + 5)
    after = rig.stats()
    assert (after.sends, after.connections_made) == (before.sends, before.connections_made)
    assert receiver.reasons == []


async def test_no_trigger_is_lost_among_proofs_of_life(rig):
    bus = rig.bus(timing={"quiet": 0.002})
    receiver = await rig.listen(bus)
    for n in range(100):
        await bus.send("a", b"%d" % n)
        await asyncio.sleep(n % 7 / 1000)
    assert await receiver.skip_to(b"99") == [b"%d" % n for n in range(99)]


async def test_open_links_run_no_keep_alive_task_and_no_thread(rig):
    # Host names are looked up on the loop's executor, so use the kind that wakeq's loops have.
    asyncio.get_running_loop().set_default_executor(ThreadPool(linger=0.01))
    threads = set(threading.enumerate())
    bus = rig.bus()
    await rig.listen(bus)
    await bus.open()
    assert not [task for task in asyncio.all_tasks() if "._keep_alive" in repr(task.get_coro())]
    await rig.until(lambda _: set(threading.enumerate()) <= threads)


async def test_the_sdk_logs_nothing_with_the_root_logger_at_info(rig, caplog):
    caplog.set_level(logging.INFO)
    bus = rig.bus()
    receiver = await rig.listen(bus)
    await bus.send("a", b"")
    await receiver.next()
    await receiver.end()
    await bus.close()
    assert caplog.messages == []
