"""Cases about Service Bus, through its real SDK."""

import asyncio
import time

import pytest

from pubsub import Publisher, Queue
from tests.end_to_end.conftest import FULL_SIZE
from tests.support.waiting import wait_until
from triggers.settings import choose_bus

pytestmark = pytest.mark.usefixtures("azure")


def publish_unheard(queue, item):
    """As if its trigger were lost."""
    with Publisher(bus="none") as publisher:
        publisher.publish(queue, item)


@pytest.mark.timeout(240)
def test_a_frozen_link_is_noticed_reported_polled_around_and_reopened(own_standin, listen, queue):
    listener = listen(timing=None if FULL_SIZE else {"quiet": 0.3, "request": 2}).wait_asleep()
    own_standin.freeze()
    frozen_at = time.monotonic()
    publish_unheard(queue, {"n": 1})
    listener.wait_for("done", timeout=90)
    print(f"Noticed after {time.monotonic() - frozen_at:.1f} s")
    assert listener.state()["link"] == "down"
    assert "The bus link is down" in listener.log
    publish_unheard(queue, {"n": 2})
    listener.wait_for("done", 2)
    own_standin.thaw()
    assert listener.wait_asleep().records("done") == [1, 2]


def test_a_link_that_ends_with_no_error_is_reopened_and_the_queue_checked(
    own_standin, listen, queue
):
    listener = listen().wait_asleep()
    publish_unheard(queue, {"n": 1})
    own_standin.drop_links("silent")
    listener.wait_for("done")
    listener.wait_asleep()
    with Publisher() as publisher:
        publisher.publish(queue, {"n": 2})
    assert listener.wait_for("done", 2) == [1, 2]


def test_a_busy_bus_repeats_the_trigger_and_not_the_put(
    own_standin, proxy, listen, publisher, queue
):
    listener = listen().wait_asleep()
    own_standin.throttle(2)
    publisher.publish(queue, {"n": 1})
    assert listener.wait_for("done") == [1]
    assert (own_standin.stats().throttled, proxy.counts()["put"]) == (2, 1)


def test_a_killed_listener_s_subscription_and_triggers_go_away(own_standin, listen, queue):
    listen().wait_asleep().kill()
    (dead,) = own_standin.stats().subscriptions
    wait_until(lambda: not own_standin.stats().connections)
    with Publisher() as publisher:
        for _ in range(6):  # Arrivals keep it from deleting itself.
            own_standin.skip_time(100)
            publisher.notify(queue)
    assert own_standin.stats().subscriptions[dead] == 6  # Unread, they do not expire.
    listen().wait_asleep()
    wait_until(lambda: dead not in own_standin.stats().subscriptions)
    assert len(own_standin.stats().subscriptions) == 1


def test_a_subscription_deleted_under_its_listener_is_made_again_and_the_backlog_drained(
    own_standin, listen, publisher, queue
):
    listener = listen(timing={"quiet": 1}).wait_asleep()
    own_standin.delete_subscription(quietly=True)
    publisher.publish_many(queue, ({"n": n} for n in range(100)))
    assert sorted(listener.wait_for("done", 100)) == list(range(100))
    listener.wait_for("link up", 2)
    assert len(own_standin.stats().subscriptions) == 1


def test_with_create_false_an_identity_that_may_not_manage_sends_and_receives(
    own_standin, proxy, listen, queue
):
    asyncio.run(choose_bus(None, subscription="mine").provision(None))
    publish_unheard(queue, {"n": 0})  # Creates the queue.
    with Publisher(bus="none") as publisher:
        publisher.publish(Queue(f"{queue.name}-later"), 0, delay=3600)  # Creates the table.
    own_standin.deny_management()
    before = own_standin.stats().management_calls, proxy.counts()["create"]
    listener = listen(app={"create": False, "subscription": "mine"}).wait_asleep()
    with Publisher(create=False) as publisher:
        publisher.publish(queue, {"n": 1})
    assert listener.wait_for("done", 2) == [0, 1]
    listener.stop()
    assert (own_standin.stats().management_calls, proxy.counts()["create"]) == before
