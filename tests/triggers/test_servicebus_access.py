"""Tokens, rights and quotas: which refusals pass, which are final, and what each one advises."""

import asyncio

import pytest

from tests.support.standin.keys import KEY, signature
from tests.support.standin.rig import TIMEOUT, Rig
from triggers.errors import ConfigurationError, Unavailable


@pytest.fixture
async def rig(own_standin):
    async with Rig(own_standin) as made:
        yield made


def with_policy(rig, policy):
    return f"Endpoint=sb://{rig.standin.host}/;SharedAccessKeyName={policy};SharedAccessKey={KEY}"


def with_signature(rig, path, **options):
    signed = signature(f"sb://{rig.standin.host}/{path}", **options)
    return f"Endpoint=sb://{rig.standin.host}/;SharedAccessSignature={signed}"


async def assert_delivers(rig, bus):
    receiver = await rig.listen(bus)
    await bus.send("a", b"hello")
    assert await receiver.next() == b"hello"


@pytest.mark.parametrize("create", [True, False])
@pytest.mark.parametrize("status", [401, 500])
async def test_a_listener_outlasts_token_checks_that_fail_in_passing(rig, status, create):
    await rig.address(subscription="mine").provision(["a"])
    bus = rig.bus(subscription="mine", create=create)
    receiver = await rig.listen(bus)
    rig.standin.fail_token_checks(8, status)
    rig.standin.drop_links()
    assert await receiver.skip_to("up") == ["down"] * 9
    await bus.send("a", b"after")
    assert await receiver.next() == b"after"


async def test_each_passing_refusal_gets_the_whole_time(rig):
    receiver = await rig.listen(rig.bus(timing={"refusal": 0.3}))
    for _ in range(2):
        rig.standin.fail_token_checks(1, 401)
        rig.standin.drop_links()
        assert await receiver.skip_to("up") == ["down", "down"]
        await asyncio.sleep(0.3)


@pytest.mark.parametrize("status", [401, 500])
async def test_a_sender_that_may_only_send_outlasts_them_too(rig, status):
    await rig.address().provision(None)
    bus = rig.bus(with_policy(rig, "send"), timing={"reused_link": 0.3})
    await bus.open()
    rig.standin.fail_token_checks(1, status)
    rig.standin.drop_links("reset")
    with pytest.raises(Unavailable):
        await bus.send("a", b"")
    await bus.send("a", b"")
    assert rig.stats().sends == 1


async def test_an_outage_of_token_checks_at_the_start_is_not_taken_for_a_wrong_key(rig):
    await rig.address(subscription="mine").provision(["a"])
    rig.standin.fail_token_checks(4, 500)
    receiver = rig.subscribe(rig.bus(subscription="mine", create=False))
    assert await receiver.skip_to("up") == ["down"] * 4
    assert "key" not in receiver.reasons[0]


async def test_a_sender_that_loses_the_race_to_create_the_topic_may_try_again(rig):
    await rig.address().provision(None)
    rig.standin.fail_token_checks(2, 404)  # The topic has its name, and is not yet usable.
    bus = rig.bus()
    with pytest.raises(Unavailable) as raised:
        await bus.send("a", b"")
    assert "key" not in str(raised.value)
    await bus.send("a", b"")
    assert rig.stats().sends == 1


async def test_at_the_subscription_quota_a_listener_clears_out_the_dead_and_takes_a_place(rig):
    bus = rig.bus(timing={"unsubscribe": 0, "cleanup_at_quota": 0.05})
    await (await rig.listen(bus)).end()  # It has no time to delete its subscription.
    [dead] = rig.stats().subscriptions
    rig.standin.limit_subscriptions(1)
    receiver = rig.subscribe(bus)
    assert [await receiver.next(), await receiver.next()] == ["down", "down"]
    assert "2,000 subscriptions" in receiver.reasons[0]
    for _ in range(2):  # Arrivals keep it from deleting itself.
        await bus.send("a", b"")
        rig.standin.skip_time(200)
    await receiver.skip_to("up")
    assert dead not in rig.stats().subscriptions


async def test_a_full_topic_says_so_and_works_once_the_unread_subscription_is_gone(rig):
    await rig.address(subscription="forgotten").provision(None)
    rig.standin.limit_topic_size(1000)
    bus = rig.bus()
    await bus.send("a", bytes(1000))
    rig.standin.skip_time(3600)
    with pytest.raises(Unavailable, match=r"is full.*nobody reads.*wakeq doctor"):
        await bus.send("a", b"")
    rig.standin.delete_subscription("forgotten")
    await assert_delivers(rig, bus)


@pytest.mark.parametrize("whole_namespace", [True, False])
async def test_a_shared_access_signature_manages_sends_and_receives(rig, whole_namespace):
    await rig.address().provision(None)
    await assert_delivers(rig, rig.bus(with_signature(rig, "" if whole_namespace else rig.topic)))


async def test_a_topic_s_own_key_manages_sends_and_receives(rig):
    await rig.address().provision(None)
    await assert_delivers(rig, rig.bus(f"{with_policy(rig, 'entity')};EntityPath={rig.topic}"))


@pytest.mark.parametrize("create", [True, False])
@pytest.mark.parametrize(("path", "life"), [("", -1), ("another-topic", 3600)])
async def test_a_signature_that_is_expired_or_for_another_topic_is_named(rig, path, life, create):
    await rig.address(subscription="mine").provision(None)
    bus = rig.bus(with_signature(rig, path, life=life), subscription="mine", create=create)
    for attempt in (bus.send("a", b""), rig.subscribe(bus).task):
        with pytest.raises(ConfigurationError, match="covers the topic and has not expired"):
            await asyncio.wait_for(attempt, TIMEOUT)


async def test_a_signature_that_expires_under_a_listener_ends_it_with_the_cause(rig):
    await rig.address(subscription="mine").provision(None)
    options = {"subscription": "mine", "create": False, "timing": {"refusal": 0.1, "quiet": 0.2}}
    receiver = rig.subscribe(rig.bus(with_signature(rig, "", life=2), **options))
    with pytest.raises(ConfigurationError, match="has not expired"):
        await asyncio.wait_for(receiver.task, TIMEOUT)


async def test_each_right_is_enough_for_its_own_work_and_a_missing_one_is_named(rig):
    await rig.address(subscription="mine").provision(["a"])
    sender, listener = (
        rig.bus(with_policy(rig, policy), subscription="mine", create=False)
        for policy in ("send", "listen")
    )
    receiver = await rig.listen(listener)
    await sender.send("a", b"hello")
    assert await receiver.next() == b"hello"
    for attempt in (listener.send("a", b""), rig.subscribe(sender).task):
        with pytest.raises(ConfigurationError, match="Send and Listen rights"):
            await asyncio.wait_for(attempt, TIMEOUT)
    with pytest.raises(ConfigurationError, match=r"Manage right.*create=False"):
        await rig.subscribe(rig.bus(with_signature(rig, "", policy="listen"))).task
