"""Each subscription has one rule, as every rule costs a credit for every trigger."""

import asyncio
import hashlib

import pytest
from azure.servicebus.aio.management import ServiceBusAdministrationClient
from azure.servicebus.management import CorrelationRuleFilter

from tests.support.standin.rig import TIMEOUT, Rig
from triggers.errors import Throttled


@pytest.fixture
async def rig(own_standin):
    async with Rig(own_standin) as made:
        yield made


async def subscription_with(rig, labels):
    """The subscription "mine", with a correlation rule for each name and label."""
    await rig.address(subscription="mine").provision([])
    async with ServiceBusAdministrationClient.from_connection_string(
        rig.standin.connection_string, connection_verify=rig.standin.env["SSL_CERT_FILE"]
    ) as client:
        for name, label in labels.items():
            rule = CorrelationRuleFilter(label=label)
            await client.create_rule(rig.topic, "mine", name, filter=rule)


def as_released(*subjects):
    return {hashlib.sha256(subject.encode()).hexdigest()[:32]: subject for subject in subjects}


async def test_a_trigger_costs_one_credit_for_each_listener_however_many_queues_it_has(rig):
    for n in range(50):
        queues = [f"account/service{n}-queue{q}" for q in range(20)]
        await rig.address(subscription=f"s{n}").provision(queues)
    bus = rig.bus(subscription="s7", create=False)
    receiver = await rig.listen(bus, None)
    await bus.open()
    before = rig.stats().credits
    await bus.send("account/service7-queue3", b"wanted")
    assert await receiver.next() == b"wanted"
    assert rig.stats().credits - before == 1 + 50 + 1
    assert set(rig.stats().subscriptions.values()) == {0}

    rig.standin.limit_credits()
    with pytest.raises(Throttled):
        async with asyncio.timeout(TIMEOUT):
            while True:
                await bus.send("account/nobody", b"")


async def test_text_in_a_subject_stays_text(rig):
    subjects = ["it's", "x') OR 1=1 OR sys.Label IN ('y", "100%_", "''"]
    await rig.address(subscription="mine").provision(subjects)
    bus = rig.bus(subscription="mine")
    receiver = await rig.listen(bus, ["more"])  # This reads the rule back, to add to it.
    assert sorted(rig.stats().filters["mine"]) == sorted([*subjects, "more"])
    await bus.send("y", b"other")
    await bus.send("more", b"wanted")
    assert await receiver.next() == b"wanted"
    assert rig.stats().deliveries == 1


@pytest.mark.parametrize("others", [[f"account/{n:060}" for n in range(20)], ["no\0xml"]])
async def test_subjects_that_fit_in_no_filter_are_chosen_by_the_listener(rig, others):
    bus = rig.bus()
    receiver = await rig.listen(bus, ["a", *others])
    assert list(rig.stats().rules.values()) == [1]
    await bus.send("b", b"other")
    await bus.send("a", b"wanted")
    assert await receiver.next() == b"wanted"


@pytest.mark.parametrize(("create", "rules"), [(False, 3), (True, 1)])
async def test_a_subscription_with_a_rule_for_each_queue_keeps_working(rig, create, rules):
    await subscription_with(rig, as_released("a", "b", "c"))
    bus = rig.bus(subscription="mine", create=create)
    receiver = await rig.listen(bus, ["a", "b"])
    await bus.send("b", b"wanted")
    assert await receiver.next() == b"wanted"
    assert sorted(rig.stats().filters["mine"]) == ["a", "b", "c"]
    assert rig.stats().rules == {"mine": rules}


async def test_provisioning_again_replaces_a_rule_for_each_queue_with_one(rig):
    await subscription_with(rig, as_released("a", "b", "c"))
    await rig.address(subscription="mine").provision(["a", "b"])
    assert (rig.stats().filters, rig.stats().rules) == ({"mine": ["a", "b"]}, {"mine": 1})


@pytest.mark.parametrize("subjects", [["a", "b"], None])
async def test_a_listener_keeps_the_user_s_own_rules_and_gets_its_triggers(rig, subjects):
    await subscription_with(rig, {"$Default": "theirs"})
    bus = rig.bus(subscription="mine")
    receiver = await rig.listen(bus, subjects)
    await bus.send("a", b"wanted")
    assert await receiver.next() == b"wanted"
    assert rig.stats().filters["mine"] == ["theirs", *(subjects or [None])]
