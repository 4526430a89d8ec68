"""Waiting work costs real listeners nothing, and a refusal of records stops them at once."""

import time

from pubsub import Queue
from tests.end_to_end import programs
from tests.end_to_end.conftest import FULL_SIZE
from tests.support.waiting import wait_until

QUIET = 60 if FULL_SIZE else 3


def test_three_listeners_make_no_request_with_a_delay_a_retry_and_a_schedule_pending(
    azure, proxy, processes, publisher, admin, queue
):
    def listen():
        cover = None if FULL_SIZE else 0.1
        return processes.start(programs.listen_with_schedule, queue=queue.name, cover=cover)

    publisher.publish(queue, "in a month", delay=30 * 86_400)
    publisher.publish(queue, "fails")
    earlier = listen()
    wait_until(lambda: len(admin.scheduled(queue).items) == 2)
    earlier.stop()
    listeners = [listen() for _ in range(3)]
    wait_until(lambda: all(one.is_asleep() for one in listeners), 60)
    assert admin.scheduled(Queue(f"{queue.name}-nightly")).next_tick
    time.sleep(1)  # The last listener's schedule trigger may still be on its way to the others.
    wait_until(lambda: all(one.is_asleep() for one in listeners))
    before = proxy.counts()
    time.sleep(QUIET)
    assert proxy.counts() == before


def test_a_listener_that_may_not_read_records_ends_before_it_leases(azure, proxy, listen):
    proxy.refuse(403, "AuthorizationPermissionMismatch", 100, operation="table-scan")
    listener = listen()
    assert listener.wait() != 0
    assert "WAKEQ_RECORDS=none" in listener.log
    assert not proxy.counts()["lease"]
