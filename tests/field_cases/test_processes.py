"""Cases about signals, crashes and forks."""

import signal

import pytest

from tests.field_cases import programs
from tests.support.waiting import wait_until


@pytest.mark.parametrize("env", ["embedded"], indirect=True)
def test_an_item_that_always_kills_its_process_is_dead_after_max_attempts(
    env, listen, processes, publisher, admin, queue
):
    publisher.publish(queue, {"n": 1, "die": True})
    for _ in range(3):
        assert listen(lease=1, max_attempts=3).wait() == -signal.SIGKILL
    listen(lease=1, max_attempts=3).wait_for("dead")
    assert processes.records("started") == [1, 1, 1]
    (letter,) = admin.dead_letters(queue)
    assert letter.attempts == 3


def test_sigterm_lets_a_handler_finish_and_releases_unstarted_items_at_once(
    env, listen, publisher, admin, queue, gate
):
    def waiting():
        return sorted(queue.codec.decode(item.body)["n"] for item in admin.peek(queue))

    publisher.publish_many(queue, ({"n": n, "until": str(gate)} for n in range(10)))
    # Items that share a key stay with their listener, so only the signal can release these.
    listener = listen(lease=600, one_at_a_time=True)
    listener.wait_for("started")
    assert waiting() == []
    listener.signal(signal.SIGTERM)
    wait_until(lambda: waiting() == list(range(1, 10)))
    assert listener.running
    gate.touch()
    assert listener.succeed().records("done") == [0]
    assert waiting() == list(range(1, 10))
    assert admin.depth(queue).items == 9


def test_a_publisher_works_and_closes_on_both_sides_of_a_fork(env, listen, processes, queue):
    listener = listen().wait_asleep()
    forking = processes.start(programs.publish_around_a_fork, queue=queue.name).succeed()
    assert forking.records("closed") == ["child", "parent"]
    assert forking.log == ""
    assert sorted(listener.wait_for("done", 4)) == ["after", "before", "child", "parent"]
