import json
import math

from pubsub import Admin, Depth, Publisher, Queue
from tests.cli.command import Running, wakeq, wakeq_json
from tests.support.waiting import wait_until
from wakeq.cli.top import Gauge

EMPTY, STOCKED = Depth(0, 0, 0, 1), Depth(5, 5, 0, 1)


def count(gauge, depth, link_is_up=True):
    now = max(0, gauge.count_at)
    gauge.begin_count(now)
    gauge.end_count(depth, link_is_up=link_is_up, now=now)
    return now


def test_an_empty_queue_is_counted_again_only_when_the_links_cover_has_ended():
    gauge = Gauge()
    gauge.link_changed(0)
    assert [count(gauge, EMPTY), count(gauge, EMPTY), gauge.count_at] == [0, 10, math.inf]


def test_counting_goes_on_through_a_cover_and_until_the_drain_has_ended():
    gauge = Gauge()
    gauge.trigger(2, 0)
    depths = [EMPTY, EMPTY, *[STOCKED] * 5, EMPTY]
    assert [count(gauge, depth) for depth in depths] == [0, 1, 2, 3, 5, 9, 17, 25]
    assert gauge.at_rest


def test_a_trigger_during_a_count_causes_another():
    gauge = Gauge()
    gauge.begin_count(0)
    gauge.trigger(0, 0.1)
    gauge.end_count(EMPTY, link_is_up=True, now=0.2)
    assert gauge.count_at == 1


def test_counting_never_rests_on_a_failure_or_a_broken_link():
    for depth, link_is_up in (None, True), (EMPTY, False):
        gauge = Gauge()
        count(gauge, depth, link_is_up)
        assert not gauge.at_rest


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
