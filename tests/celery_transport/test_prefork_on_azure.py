"""One stock prefork worker, with events on, on Azurite and the Service Bus stand-in."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, chord, group

from tests.celery_transport.project import make_app
from tests.celery_transport.rig import Site
from tests.cli.command import wakeq
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from wakeq import ConfigurationError

WAIT = {"timeout": 30, "interval": 0.02}


@pytest.fixture(scope="module")
def site(azurite, standin, tmp_path_factory):
    with Proxy(azurite) as proxy:
        azure = {"storage": proxy.connection_string, "bus": standin.connection_string}
        with Site(tmp_path_factory.mktemp("celery"), max_attempts=2, **azure) as site:
            site.proxy, site.prefork = proxy, site.worker("prefork", 2, "-E")
            yield site


def test_a_chain_a_group_a_chord_and_a_retry_give_their_results(site):
    add, total = site["add"], site["total"]
    results = [
        chain(add.s(1, 2), add.s(3)).delay(),
        group(add.s(n, n) for n in range(3)).delay(),
        chord([add.s(n, n) for n in range(3)], total.s()).delay(),
        site["succeed_on_retry"].delay(),
    ]
    assert [result.get(**WAIT) for result in results] == [6, [0, 2, 4], 6, 1]


def test_a_task_larger_than_a_message_runs(site):
    text = "".join(map(str, range(60_000)))
    assert site["add"].delay(text, "!").get(**WAIT) == text + "!"


def test_a_topic_exchange_reaches_every_queue_that_matches(site):
    site["note"].apply_async(["both"], exchange="news", routing_key="sport.news")
    assert len(site.wait_for_runs("both", 2)) == 2


def test_a_task_that_no_queue_would_get_is_refused(site):
    with pytest.raises(ConfigurationError, match="no queue is bound to exchange 'news'"):
        site["note"].apply_async(["lost"], exchange="news", routing_key="weather")


def test_a_broadcast_task_reaches_the_worker(site):
    site["note"].apply_async(["broadcast"], queue="everyone")
    assert site.wait_for_runs("broadcast")


def test_a_countdown_waits_in_storage_and_not_in_the_worker(site):
    began = time.time()
    result = site["note"].apply_async(["later"], countdown=2)
    assert site.inspect(site.prefork).scheduled() == {site.prefork.name: []}
    assert site.wait_for_runs("later")[0]["at"] >= began + 2
    line = next(line for line in site.prefork.log.splitlines() if result.id in line)
    received = datetime.strptime(line[1:24], "%Y-%m-%d %H:%M:%S,%f")
    assert received.timestamp() >= began + 1


def test_a_rejected_task_is_a_dead_letter_with_its_own_id(site):
    result = site["reject"].delay("rejected", requeue=False)
    (letter,) = wait_until(lambda: site.admin.dead_letters(site.queue, [result.id]))
    assert "Celery rejected it" in letter.reason
    assert len(site.runs("rejected")) == 1


def test_the_command_line_shows_and_redrives_a_task_that_no_worker_knows(site):
    result = site.app.send_task("unknown")
    wait_until(lambda: site.admin.dead_letters(site.queue, [result.id]))
    where = ["--storage", site.options["storage"], "--bus", site.options["bus"]]
    where += ["--topic", site.name]
    assert site.name in wakeq("top", site.name, "--once", *where).stdout
    wakeq("dead", "redrive", site.name, result.id, *where)
    wait_until(lambda: site.prefork.log.count("unregistered task of type 'unknown'") == 2)


def test_a_task_that_is_requeued_for_ever_ends_as_a_dead_letter(site):
    result = site["reject"].delay("requeued", requeue=True)
    wait_until(lambda: site.admin.dead_letters(site.queue, [result.id]))
    assert [run["redelivered"] for run in site.runs("requeued")] == [False, True]


def test_a_task_whose_pool_process_dies_runs_again(site):
    assert site["kill_first_process"].delay().get(**WAIT) == "survived"


def test_a_revoked_task_does_not_run(site):
    site.app.control.revoke("revoked-id", destination=[site.prefork.name], reply=True, timeout=30)
    site["note"].apply_async(["revoked"], task_id="revoked-id")
    site.prefork.saying("Discarding revoked task: note[revoked-id]")
    assert not site.runs("revoked")


def test_rpc_results_come_back_over_the_bus(site):
    queue = f"{site.name}-rpc"
    settings = site.settings | {"result_backend": "rpc://", "task_default_queue": queue}
    worker = site.worker("solo", 1, "-Q", queue, **settings)
    with make_app(str(site.folder), queue, settings) as app:
        add = app.tasks["add"]
        assert chain(add.s(1, 2), add.s(3)).delay().get(timeout=30) == 6
        assert group(add.s(n, n) for n in range(3)).delay().get(timeout=30) == [0, 2, 4]
        created = site.proxy.counts()["create"]
        polled = add.delay("x" * 100_000, "y")
        wait_until(polled.ready)
        assert polled.result == "x" * 100_000 + "y"
        assert site.proxy.counts()["create"] == created
    worker.kill()


def test_an_idle_worker_answers_control_and_sends_events_with_no_storage_request(site):
    def is_asleep():
        lines = [line for line in site.prefork.log.splitlines() if "] Queue '" in line]
        states = dict(line.split("] Queue ")[1].split(" is ") for line in lines)
        return set(states.values()) == {"asleep"}

    site["note"].apply_async(["next month"], eta=datetime.now(UTC) + timedelta(days=30))
    site["note"].delay("awake")
    site.wait_for_runs("awake")
    wait_until(is_asleep, 60)
    before, worker, events = site.proxy.requests(), site.prefork, []

    ids = [f"{number:036}" for number in range(4000)]  # Past an event's size, there and back.
    site.app.control.revoke(ids, destination=[worker.name], reply=True, timeout=30)
    assert set(ids) <= set(site.inspect(worker).revoked()[worker.name])
    with site.app.connection() as connection:
        receiver = site.app.events.Receiver(connection, {"*": events.append})
        receiver.capture(limit=2, timeout=30)

    assert {event["type"] for event in events} == {"worker-heartbeat"}
    assert site.proxy.requests() == before
