"""Sleeping, waking and reconnecting, over and over, leaves nothing behind."""

from typing import NamedTuple

import psutil
import pytest

from pubsub import Publisher
from tests.end_to_end.conftest import FULL_SIZE
from tests.support.waiting import wait_until

WARM_UP, CYCLES, STOCK_EVERY = (50, 1000, 250) if FULL_SIZE else (4, 20, 20)


class Stock(NamedTuple):
    threads: int
    descriptors: int
    objects: int
    resident_kb: int


def take_stock(listener):
    process = psutil.Process(listener.process.pid)
    wait_until(lambda: process.num_threads() == 1)
    objects = listener.live_objects()
    return Stock(process.num_threads(), process.num_fds(), objects, process.memory_info().rss >> 10)


@pytest.mark.timeout(120 + 2 * CYCLES)
def test_cycles_of_sleep_wake_and_reconnect_leave_memory_threads_and_sockets_flat(
    env, request, tmp_path, listen, queue
):
    standin = request.getfixturevalue("standin") if env == "azure" else None
    listener = listen(app={"max_idle": 0}, cover=0.01, timing={}).wait_asleep()

    def cycle(n):
        with Publisher() as publisher:  # Its hang-up makes the local bus check its registration.
            publisher.publish(queue, {"n": n})
            listener.wait_for("done", n + 1)
            link_ups = len(listener.wait_asleep().records("link up"))
            for registration in tmp_path.glob("wakeq/bus/*/*.json"):
                registration.unlink()
        if standin:
            standin.drop_links(("idle", "silent", "close", "reset")[n % 4])
        listener.wait_for("link up", link_ups + 1)
        listener.wait_asleep()

    stocks = []
    for n in range(WARM_UP + CYCLES + 1):
        cycle(n)
        if n >= WARM_UP and (n - WARM_UP) % STOCK_EVERY == 0:
            stocks.append(take_stock(listener))
    print(*stocks, sep="\n")
    before, after = stocks[0], stocks[-1]
    # The slack is for kept-alive connections, and for libraries' bounded caches of URLs and text.
    assert after.descriptors <= before.descriptors + 2
    assert after.objects - before.objects < 500
    assert after.resident_kb - before.resident_kb < 4096
