import asyncio
import itertools
import json

import pytest

from listener.testing.virtual_loop import VirtualLoop
from pubsub import Admin, Depth, Publisher, Queue
from tests.cli.command import Running, wakeq, wakeq_json
from tests.support.waiting import wait_until
from triggers import CloudQueueWorkDetectedTriggerEvent, LinkDown, LinkUp, Unavailable
from triggers._runtime.clock import monotonic
from wakeq.monitor import DepthMonitor


def trigger(**fields):
    return CloudQueueWorkDetectedTriggerEvent(storage_account="a", queue_name="jobs", **fields)


def follow(events, messages=lambda at: 0, **facts):
    """Two virtual minutes. Gives the times at which counts began, and whether they came to rest."""
    counts = []

    async def main():
        began = monotonic()

        class SlowAdmin:
            async def depth(self, queue):
                counts.append(at := round(monotonic() - began, 1))
                await asyncio.sleep(0.2)
                return Depth(messages(at), 0, 0, 1, **facts)

        monitor = DepthMonitor(SlowAdmin(), Queue("jobs"), lambda: None)
        running = asyncio.create_task(monitor.run())
        for at, event in ({0: LinkUp()} | events).items():
            await asyncio.sleep(began + at - monotonic())
            monitor.on_event(event, monotonic())
        await asyncio.sleep(began + 120 - monotonic())
        running.cancel()
        return monitor.at_rest

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return counts, runner.run(main())


def gaps(counts, since=0):
    return [round(b - a, 1) for a, b in itertools.pairwise(counts) if a >= since]


def test_an_empty_queue_rests_once_the_links_cover_has_ended():
    counts, at_rest = follow({})
    assert at_rest and 10 <= counts[-1] <= 11 and len(counts) <= 7


def test_counting_goes_on_through_a_cover_and_until_the_drain_has_ended():
    counts, at_rest = follow({20: trigger(cover=2)}, lambda at: 5 if 22 <= at < 60 else 0)
    assert at_rest and 20 in counts and counts[-2] < 60 <= counts[-1]
    assert min(gaps(counts)) >= 1 and 4 < max(gaps(counts, since=20)) <= 8.2


def test_a_changing_depth_is_counted_each_second():
    counts, _ = follow({20: trigger()}, lambda at: 200 - int(at) if at >= 20 else 0)
    assert set(gaps(counts, since=20)) == {1}


def test_triggers_during_a_count_cause_one_more():
    counts, at_rest = follow({20: trigger(), 20.1: trigger(), 20.15: trigger()})
    assert at_rest and [at for at in counts if at >= 20] == [20, 21]


def test_delayed_work_is_counted_at_once():
    assert 20 in follow({20: trigger(due_in=600)})[0]


@pytest.mark.parametrize("facts", [{"timers": 5}, {"paused": True}])
def test_timers_and_a_paused_backlog_are_counted_only_after_a_trigger(facts):
    events = {40: trigger(state_changed=True), 80: trigger(timer_in=0, cover=5)}
    counts, at_rest = follow(events, lambda at: 5, **facts)
    assert at_rest and {40, 80} <= set(counts) and counts[-1] >= 85
    assert not [at for at in counts if 12 < at < 40 or 42 < at < 80 or at > 87]


def unavailable(at):
    raise Unavailable("down")


@pytest.mark.parametrize(
    "case", [({}, unavailable), ({20: LinkDown(reason="cut")},)], ids=["storage", "link"]
)
def test_counting_never_rests_on_a_failure_or_a_broken_link(case):
    counts, at_rest = follow(*case)
    assert not at_rest and counts[-1] > 110 and min(gaps(counts)) >= 1


def test_top_follows_a_drain_and_then_asks_storage_nothing(env, queue_name, request, monkeypatch):
    proxy = env == "azure" and request.getfixturevalue("proxy")
    settings = ["--storage", proxy.connection_string] if proxy else []
    with Running("top", "--json", *settings) as top, Publisher() as publisher, Admin() as admin:

        def shows(**facts):
            rows = json.loads(top.lines[-1])["queues"]
            return rows and facts.items() <= rows[0].items()

        top.saying('"link":"up"')
        publisher.publish_many(Queue(queue_name), range(7))
        wait_until(lambda: shows(queue=queue_name, messages=1, items=7, triggers=1))
        admin.purge(Queue(queue_name))
        wait_until(lambda: shows(messages=0, items=0, at_rest=True))
        requests = json.loads(top.lines[-1])["requests"]
        assert top.stop() == 0
    assert not proxy or proxy.requests() == requests


def test_once_counts_a_listeners_queues(embedded, write_worker, queue_name):
    write_worker()
    with Publisher() as publisher:
        publisher.publish_many(Queue(queue_name), range(1200))
    assert wakeq_json("top", "worker:app", "--once")["queues"][0]["items"] == 1200
    assert "1,200" in wakeq("top", queue_name, "--once").stdout


def test_an_apps_queue_that_is_yet_to_be_created_counts_as_empty(embedded, write_worker):
    write_worker()
    wakeq("publish", "another", stdin="1")
    assert wakeq_json("top", "worker:app", "--once")["queues"][0]["items"] == 0
