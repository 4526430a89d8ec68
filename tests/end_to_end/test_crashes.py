"""Handlers that block, raise or kill their process, and processes that are killed."""

import time

from tests.end_to_end.conftest import FULL_SIZE
from tests.support.waiting import wait_until


def pack_with(culprit):
    return [{"n": n, **(culprit if n == 617 else {})} for n in range(1000)]


INNOCENT = [n for n in range(1000) if n != 617]


def test_an_idle_listener_handles_the_item_of_one_that_is_killed(
    env, listen, processes, publisher, queue, gate
):
    lease = 8 if FULL_SIZE or env == "azure" else 2
    listeners = [listen(lease=lease) for _ in range(2)]
    for listener in listeners:
        listener.wait_asleep()
    publisher.publish(queue, {"n": 1, "until": str(gate)})
    wait_until(lambda: processes.records("started"))
    idle, holder = sorted(listeners, key=lambda listener: listener.records("started"))
    holder.kill()
    killed_at = time.monotonic()
    gate.touch()
    assert idle.wait_for("done") == [1]
    print(f"With a lease of {lease} s, handled {time.monotonic() - killed_at:.1f} s after the kill")
    assert idle.state()["triggers"] == 1


def test_one_item_of_1000_that_raises_is_the_only_dead_letter(env, listen, publisher, admin, queue):
    publisher.publish_many(queue, pack_with({"failures": 99}))
    assert admin.depth(queue).messages == 1
    listener = listen(max_attempts=3, retry_delay=0)
    listener.wait_for("dead")
    listener.wait_asleep()
    assert sorted(listener.records("done")) == INNOCENT
    (letter,) = admin.dead_letters(queue)
    assert (queue.codec.decode(letter.body)["n"], letter.attempts) == (617, 3)
    assert "as ordered" in letter.reason


def test_one_item_of_1000_that_kills_its_process_is_the_only_dead_letter(
    env, listen, processes, publisher, admin, queue
):
    publisher.publish_many(queue, pack_with({"die": True}))
    assert admin.depth(queue).messages == 1

    def restart_until_empty():
        if not any(child.running for child in processes.children):
            listen(lease=1, max_attempts=1)
        return processes.records("dead") and not admin.depth(queue).messages

    wait_until(restart_until_empty, 110)
    assert sorted(set(processes.records("done"))) == INNOCENT
    (letter,) = admin.dead_letters(queue)
    assert queue.codec.decode(letter.body)["n"] == 617
    assert "process died" in letter.reason
    print(f"It killed {len(processes.children) - 1} processes")


def test_blocking_handlers_that_fill_the_pool_keep_their_leases(
    azure, proxy, listen, publisher, queue, gate
):
    holder = listen(lease=3, concurrency=4).wait_asleep()
    publisher.publish_many(queue, ({"n": n, "until": str(gate)} for n in range(4)), pack=False)
    holder.wait_for("started", 4)
    rival = listen(lease=3)
    rival.wait_for("ready")
    wait_until(lambda: proxy.counts()["update"] >= 4 * 4)  # Four renewals outlast a lease.
    gate.touch()
    holder.wait_for("done", 4)
    assert holder.wait_asleep().state()["lost_leases"] == 0
    assert (sorted(holder.records("started")), rival.records("started")) == ([0, 1, 2, 3], [])
