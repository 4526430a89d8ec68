"""The Service Bus bus while the service drops, freezes, forgets, throttles and refuses."""

import asyncio
import gc
import traceback

import psutil
import pytest
from azure.core.exceptions import ClientAuthenticationError

from tests.support.standin import StubCredential
from tests.support.standin.keys import KEY
from tests.support.standin.rig import TIMEOUT, Rig
from triggers._runtime.backoff import Backoff
from triggers.errors import ConfigurationError, Throttled, Unavailable
from triggers.servicebus.sdk import with_timeout

WATCHFUL = {"quiet": 0.05, "request": 1, "unsubscribe": 0.1}
BOTH_TRANSPORTS = pytest.mark.parametrize("websockets", [False, True])


class FailingCredential(StubCredential):
    failing = True

    def get_token(self, *scopes, **options):
        if self.failing:
            raise ClientAuthenticationError("no token today")
        return super().get_token()


@pytest.fixture
async def rig(own_standin):
    async with Rig(own_standin) as made:
        yield made


@pytest.fixture
def no_collector():
    """So that a leaked socket stays open, to be counted."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def sockets_to(standin):
    connections = psutil.Process().net_connections()
    return [each for each in connections if each.raddr and each.raddr.port == standin.port]


async def assert_recovers(bus, receiver):
    assert await receiver.next() == "down"
    await receiver.skip_to("up")
    await bus.send("a", b"after")
    await receiver.skip_to(b"after")


@pytest.mark.parametrize("how", ["idle", "silent", "close", "reset", "stall"])
async def test_a_link_that_the_service_ends_is_reported_and_reopened(rig, how):
    bus = rig.bus(timing={"quiet": 0.05, "reused_link": 0.3})
    receiver = await rig.listen(bus)
    await bus.open()
    rig.standin.drop_links(how)
    await bus.send("a", b"on a link that was ended")
    assert await receiver.next() == "down"
    assert "up" in await receiver.skip_to(b"on a link that was ended")


async def test_a_frozen_broker_is_noticed(rig):
    bus = rig.bus(timing=WATCHFUL)
    receiver = await rig.listen(bus)
    rig.standin.freeze()
    assert await receiver.next() == "down"
    assert "did not answer" in receiver.reasons[0]
    rig.standin.thaw()
    await receiver.skip_to("up")
    await bus.send("a", b"after")
    await receiver.skip_to(b"after")


async def test_a_restarted_broker_keeps_its_entities_and_is_found_again(rig):
    bus = rig.bus()
    receiver = await rig.listen(bus)
    await bus.open()
    before = rig.stats().filters
    rig.standin.kill()
    with pytest.raises(Unavailable):
        await bus.send("a", b"")
    rig.standin.start()
    await assert_recovers(bus, receiver)
    assert rig.stats().filters == before


async def test_a_broker_that_is_down_at_the_start_is_reported_and_waited_for(rig):
    rig.standin.kill()
    receiver = rig.subscribe(rig.bus())
    assert await receiver.next() == "down"
    rig.standin.start()
    assert set(await receiver.skip_to("up")) <= {"down"}


@pytest.mark.parametrize("quietly", [False, True])
async def test_a_subscription_deleted_under_its_receiver_is_made_again(rig, quietly):
    bus = rig.bus(timing={"quiet": 0.05})
    receiver = await rig.listen(bus)
    rig.standin.delete_subscription(quietly=quietly)
    await assert_recovers(bus, receiver)
    assert list(rig.stats().filters.values()) == [["a"]]


async def test_a_deleted_topic_is_made_again_by_a_sender_or_a_listener(rig):
    bus = rig.bus()
    await bus.open()
    rig.standin.delete_topic()
    await bus.send("a", b"")
    receiver = await rig.listen(bus)
    rig.standin.delete_topic()
    await assert_recovers(bus, receiver)


async def test_a_busy_service_raises_throttled_and_keeps_its_connection(rig):
    bus = rig.bus()
    await bus.open()
    before = rig.stats().connections_made
    rig.standin.throttle(2)
    for _ in range(2):
        with pytest.raises(Throttled):
            await bus.send("a", b"")
    await bus.send("a", b"")
    assert (rig.stats().sends, rig.stats().connections_made) == (1, before)


async def test_busy_management_delays_set_up_and_no_more(rig):
    rig.standin.throttle(3, management=True)
    with pytest.raises(Throttled):
        await rig.bus().send("a", b"")
    await rig.address().provision(None)
    rig.standin.throttle(2, management=True)
    assert await rig.subscribe(rig.bus()).skip_to("up") == ["down", "down"]


async def test_create_false_works_with_no_right_to_manage_and_never_tries(rig):
    await rig.address(subscription="mine").provision(["a"])
    rig.standin.deny_management(True)
    before = rig.stats().management_calls
    bus = rig.bus(create=False, subscription="mine")
    receiver = await rig.listen(bus)
    rig.standin.drop_links()
    await assert_recovers(bus, receiver)
    await receiver.end()
    assert rig.stats().management_calls == before


@pytest.mark.parametrize(
    ("fault", "create", "fix"),
    [
        ("deny_management", True, "Manage right.*create=False"),
        ("reject_key", True, "key in WAKEQ_BUS"),
        ("reject_key", False, "key in WAKEQ_BUS"),
        ("basic_tier", True, "Basic tier.*Standard"),
        ("basic_tier", False, "Standard tier"),
    ],
)
async def test_a_permanent_fault_names_its_fix_and_not_the_key(rig, fault, create, fix):
    getattr(rig.standin, fault)(True)
    bus = rig.bus(create=create, subscription="mine")
    for attempt in (bus.send("a", b""), rig.subscribe(bus).task):
        with pytest.raises(ConfigurationError, match=fix) as raised:
            await asyncio.wait_for(attempt, TIMEOUT)
        assert KEY[:20] not in "".join(traceback.format_exception(raised.value))


async def test_looking_for_unread_subscriptions_needs_the_right_to_manage(rig):
    rig.standin.deny_management()
    with pytest.raises(ConfigurationError, match="Manage right"):
        await rig.address().unread_subscriptions()


async def test_a_token_without_a_role_names_the_role(rig):
    options = {"credential": StubCredential("a stranger's"), "subscription": "mine"}
    with pytest.raises(ConfigurationError, match="Data Owner"):
        await rig.address(rig.standin.host, **options).provision(None)
    with pytest.raises(ConfigurationError, match="Data Sender"):
        await rig.bus(rig.standin.host, create=False, **options).send("a", b"")


async def test_a_key_that_stays_revoked_ends_the_subscription(rig):
    receiver = await rig.listen(rig.bus(timing={"refusal": 0.2}))
    rig.standin.reject_key(True)
    rig.standin.drop_links()
    with pytest.raises(ConfigurationError, match="key in WAKEQ_BUS"):
        await asyncio.wait_for(receiver.task, TIMEOUT)


async def test_a_credential_that_fails_is_fatal_only_if_it_never_worked(rig):
    credential = FailingCredential()
    bus = rig.bus(rig.standin.host, credential=credential)
    for attempt in (bus.send("a", b""), rig.subscribe(bus).task):
        with pytest.raises(ConfigurationError, match="no token today"):
            await asyncio.wait_for(attempt, TIMEOUT)
    credential.failing = False
    receiver = await rig.listen(bus)
    credential.failing = True
    rig.standin.drop_links()
    assert [await receiver.next() for _ in range(5)] == ["down"] * 5
    credential.failing = False
    await receiver.skip_to("up")


@BOTH_TRANSPORTS
async def test_every_send_to_a_frozen_broker_ends_and_leaves_no_socket(
    rig, websockets, no_collector
):
    await rig.address().provision(None)
    bus = rig.bus(websockets=websockets, timing={"send": 0.8, "reused_link": 0.1})
    await bus.open()
    rig.standin.freeze()
    sends = asyncio.gather(*(bus.send("a", b"") for _ in range(50)), return_exceptions=True)
    assert {type(error) for error in await asyncio.wait_for(sends, TIMEOUT)} == {Unavailable}
    await rig.until(lambda _: not sockets_to(rig.standin))


@BOTH_TRANSPORTS
async def test_cancelling_ends_a_subscription_at_any_stage_of_a_freeze(
    rig, websockets, no_collector
):
    tasks = asyncio.all_tasks()
    never = {"quiet": 600, "request": 600, "unsubscribe": 0.1}
    await rig.address(subscription="mine").provision(None)
    bus = rig.bus(websockets=websockets, timing=never)
    receiving = await rig.listen(bus)
    rig.standin.freeze()
    creating = rig.subscribe(bus)
    attaching = rig.subscribe(
        rig.bus(websockets=websockets, timing=never, create=False, subscription="mine")
    )
    await rig.until(lambda _: len(sockets_to(rig.standin)) >= 3)
    receivers = [receiving, creating, attaching]
    await asyncio.gather(*(receiver.end() for receiver in receivers))
    assert all(receiver.task.cancelled() for receiver in receivers)
    await rig.until(lambda _: not sockets_to(rig.standin) and asyncio.all_tasks() == tasks)


async def test_cancelling_in_a_stream_of_deliveries_always_ends_the_subscription(rig):
    await rig.address(subscription="mine").provision(None)
    bus = rig.bus(create=False, subscription="mine")
    for turns in range(40):
        receiver = await rig.listen(bus)
        sending = asyncio.gather(*(bus.send("a", b"") for _ in range(5)))
        await receiver.next()
        for _ in range(turns):
            await asyncio.sleep(0)
        await receiver.end()
        await sending
        assert receiver.task.cancelled()


async def test_closing_during_a_send_leaves_no_link(rig):
    bus = rig.bus()
    sends = asyncio.gather(*(bus.send("a", b"") for _ in range(3)), return_exceptions=True)
    await asyncio.sleep(0)
    await bus.close()
    assert {type(error) for error in await sends} == {Unavailable}
    await rig.until(lambda stats: stats.connections == 0)


async def test_a_call_that_swallows_cancellations_is_ended_all_the_same():
    swallowed = []

    async def stubborn():
        while len(swallowed) < 2:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError as cancellation:
                swallowed.append(cancellation)
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        await with_timeout(0.01, stubborn())
    assert len(swallowed) == 2


@pytest.mark.parametrize(("websockets", "cycles"), [(False, 1000), (True, 100)])
async def test_reconnecting_leaks_no_socket_or_task(rig, websockets, cycles, no_collector):
    tasks, files = asyncio.all_tasks(), psutil.Process().num_fds()
    bus = rig.bus(websockets=websockets, timing={"reconnect": Backoff(0, 0)})
    receiver = await rig.listen(bus)
    for cycle in range(cycles):
        rig.standin.drop_links(["idle", "silent", "close", "reset"][cycle % 4])
        assert await receiver.skip_to("up") == ["down"]
        if cycle % 9 == 0:
            await bus.send("a", b"")
            await receiver.next()
    await receiver.end()
    await bus.close()
    await rig.until(lambda stats: stats.connections == 0 and asyncio.all_tasks() == tasks)
    await rig.until(lambda _: psutil.Process().num_fds() <= files)
