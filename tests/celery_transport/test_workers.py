"""Stock workers on the embedded store: leases, prefetch, shutdown and crashes."""

import signal
import time

import pytest

from tests.celery_transport.rig import CELERY, Site
from tests.cli.command import WAKEQ
from tests.support.waiting import wait_until


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path, lease=2) as site:
        yield site


def test_a_killed_worker_loses_no_task_and_one_three_leases_long_runs_once(site):
    doomed = site.worker("threads", 20)
    for _ in range(20):
        site["hold"].delay("held", "gate")
    site.wait_for_runs("held", 20)
    doomed.kill()
    site.worker("threads", 40)
    assert all(run["redelivered"] for run in site.wait_for_runs("held", 40)[20:])
    time.sleep(3 * site.options["lease"])
    site.open("gate")
    site.wait_until_empty()
    assert len(site.runs("held")) == 40


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_warm_shutdown_releases_prefetched_tasks_while_one_still_runs(tmp_path, pool):
    with Site(tmp_path, lease=600) as site:
        worker = site.worker(pool, 1)
        site["hold"].delay("running", "gate")
        site.wait_for_runs("running")
        for _ in range(3):
            site["note"].delay("prefetched")
        wait_until(lambda: worker.log.count("] received") == 4)
        worker.process.send_signal(signal.SIGTERM)

        wait_until(lambda: len(site.admin.peek(site.queue)) == 3)
        assert [waiting.attempts for waiting in site.admin.peek(site.queue)] == [0, 0, 0]
        site.open("gate")
        assert worker.process.wait(30) == 0
        assert site.admin.depth(site.queue).items == 3
        assert not site.runs("prefetched")
        assert "Traceback" not in worker.log


def test_a_worker_follows_its_pool_as_it_grows_and_its_queues_as_they_change(site):
    worker = site.worker("prefork", 1, "--prefetch-multiplier", "1")
    control, to_worker = site.app.control, {"destination": [worker.name], "reply": True}
    for _ in range(3):
        site["hold"].delay("held", "gate")
    site.wait_for_runs("held")
    assert site.inspect(worker).reserved() == {worker.name: []}
    control.pool_grow(2, timeout=30, **to_worker)
    site.wait_for_runs("held", 3)
    site.open("gate")

    control.cancel_consumer(site.name, timeout=30, **to_worker)
    site["note"].delay("cancelled")
    control.add_consumer("Added", timeout=30, **to_worker)
    site["note"].apply_async(["added"], queue="Added")
    site.wait_for_runs("added")
    assert len(site.runs("held")) == 3
    assert not site.runs("cancelled")


def test_a_new_worker_learns_from_the_others_what_is_revoked(site):
    first = site.worker("solo", 1)
    site.app.control.revoke("an-id", destination=[first.name], reply=True, timeout=30)
    second = site.worker("solo", 1, mingle=True)
    assert site.inspect(second).revoked() == {second.name: ["an-id"]}


def test_the_agent_starts_a_worker_for_what_beat_sends(site):
    schedule = {"often": {"task": "note", "schedule": 0.5, "args": ["tick"]}}
    site.start(*CELERY, "beat", "-s", site.folder / "beat", beat_schedule=schedule)
    where = ["--storage", site.options["storage"], "--topic", site.name]
    worker = [*CELERY, "worker", "-P", "solo", "--without-mingle"]
    agent = site.start(*WAKEQ, "agent", *where, "--queue", site.queue.name, "--", *worker)
    site.wait_for_runs("tick", 2)
    agent.process.terminate()
    assert agent.process.wait(30) == 0


def test_a_worker_with_no_bus_polls(tmp_path):
    with Site(tmp_path, bus="none", poll=0.1) as site:
        worker = site.worker("solo", 1, "-Q", site.name, mingle=True)
        assert site["add"].delay(1, 2).get(timeout=30, interval=0.02) == 3
        assert "Traceback" not in worker.log
