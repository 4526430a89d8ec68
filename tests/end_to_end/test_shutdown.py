"""Signals end a listener without losing anything."""

import signal

import pytest

from tests.support.waiting import wait_until

embedded_only = pytest.mark.parametrize("env", ["embedded"], indirect=True)


def waiting(admin, queue):
    return sorted(queue.codec.decode(item.body)["n"] for item in admin.peek(queue))


@embedded_only
def test_a_second_signal_exits_at_once(env, listen, publisher, admin, queue, gate):
    listener = listen(app={"shutdown_timeout": 600})
    publisher.publish(queue, {"n": 1, "until": str(gate)})
    listener.wait_for("started")
    listener.signal(signal.SIGTERM)
    wait_until(lambda: "Stopping" in listener.log)
    listener.signal(signal.SIGINT)
    assert listener.wait() == 128 + signal.SIGINT
    assert admin.depth(queue).messages == 1


@embedded_only
def test_an_item_that_outlasts_the_shutdown_timeout_is_released_and_its_neighbour_is_not(
    env, listen, publisher, admin, queue, gate
):
    listener = listen(app={"shutdown_timeout": 0.2}, lease=600)
    publisher.publish_many(queue, [{"n": 1, "until": str(gate)}, {"n": 2}])
    listener.wait_for("started", 2)
    listener.wait_for("done")
    listener.stop()
    assert listener.records("shut down")
    assert "handlers still running" in listener.log
    assert waiting(admin, queue) == [1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_a_sleeping_listener_cleanly(azure, own_standin, listen, number):
    listener = listen(level="WARNING").wait_asleep()
    listener.signal(number)
    assert listener.succeed().log == ""
    assert listener.records("shut down")
    assert own_standin.stats().subscriptions == {}
