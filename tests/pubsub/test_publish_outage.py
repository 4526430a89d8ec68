"""Publishing while the bus is down, on virtual time."""

import asyncio

import pytest

from pubsub import AsyncPublisher, NotAnnounced, Publisher, Queue
from pubsub.sender import on_uncovered
from tests.pubsub.publishing import items_in, triggers_of
from tests.support.virtual import World, now, virtual
from triggers.errors import ConfigurationError, Unavailable

numbers, others = Queue("numbers", int), Queue("others", int)
DOWN = Unavailable("the bus is down")


def calls(publisher):
    return [
        lambda: publisher.publish(numbers, 1),
        lambda: publisher.publish(others, 1),
        lambda: publisher.publish(numbers, 1, delay=30),
        lambda: publisher.publish_many(others, [2, 3]),
        lambda: publisher.notify(Queue("third")),
    ]


@pytest.mark.parametrize("failing_takes", [0.005, 20], ids=["refused", "silent"])
@virtual
async def test_only_the_first_publish_of_an_outage_waits_whatever_the_queue(world, failing_takes):
    triggers_of(world, lambda: DOWN, latency=failing_takes)
    for call in calls(world.publisher) * 2:
        with pytest.raises(NotAnnounced, match="needs no resend"):
            await call()
        assert now() == pytest.approx(5)
    assert sorted(await items_in(world.store, others)) == [1, 1, 2, 2, 3, 3]


@virtual
async def test_publishes_that_overlap_the_first_give_up_with_it(world):
    triggers_of(world, lambda: DOWN)
    first = asyncio.create_task(world.publisher.publish(numbers, 1))
    await asyncio.sleep(4)
    ends = await asyncio.gather(first, world.publisher.publish(others, 1), return_exceptions=True)
    assert ({type(end) for end in ends}, now()) == ({NotAnnounced}, pytest.approx(5))


@virtual
async def test_each_outage_costs_one_wait_and_one_warning_and_its_end_is_noticed(world, caplog):
    down = []
    triggers = triggers_of(world, lambda: down and DOWN)
    async with AsyncPublisher(on_unannounced="log", **world.settings) as publisher:
        for outage in (1, 2):
            down.append(True)
            began = now()
            for call in calls(publisher):
                await call()
            assert now() - began == pytest.approx(5)
            assert caplog.text.count("needs no resend") == outage
            down.clear()
            await asyncio.sleep(30)
            triggers.clear()
            await publisher.publish(numbers, 1)
            assert len(triggers) == 1
            await asyncio.sleep(30)


@virtual
async def test_where_a_listener_asks_a_publish_gives_it_a_future_in_place_of_the_error(world):
    down, futures = [True], []
    triggers_of(world, lambda: down and DOWN)
    on_uncovered.set(futures.append)
    for call in calls(world.publisher):
        await call()
    assert now() == pytest.approx(1)
    await asyncio.sleep(66)
    assert [future.done() for future in futures] == [False] * 5
    down.clear()
    await asyncio.sleep(3)
    await world.publisher.publish(numbers, 1)
    assert [future.result(0) for future in futures] == [None] * 5


@pytest.mark.parametrize("end", ["closed", "wrong key"])
@virtual
async def test_that_future_fails_once_no_trigger_can_get_through(world, end):
    faults, futures = [DOWN], []
    triggers_of(world, lambda: faults[-1])
    on_uncovered.set(futures.append)
    await world.publisher.publish(numbers, 1)
    if end == "closed":
        await world.publisher.close()
    else:
        faults.append(ConfigurationError("wrong key"))
        await asyncio.sleep(3)
        with pytest.raises(NotAnnounced, match=end):
            await world.publisher.publish(numbers, 2)
    [future] = futures
    with pytest.raises(NotAnnounced, match=end):
        future.result(0)


async def test_a_blocking_publisher_gives_that_future_to_its_callers_context(monkeypatch):
    monkeypatch.setattr("pubsub.sender._HANDLER_TRIGGER_TIMEOUT", 0)
    down, futures = [True], []
    async with World() as world:
        triggers_of(world, lambda: down and DOWN)
        on_uncovered.set(futures.append)
        with Publisher(**world.settings) as publisher:
            for call in calls(publisher):
                call()
            assert [future.done() for future in futures] == [False] * 5
            down.clear()
            assert [future.result(30) for future in futures] == [None] * 5
