"""The commands that store, show and delete timers, and that pause queues."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from pubsub import Admin, Publisher, Queue
from tests.cli.command import Running, refusal, wakeq, wakeq_json
from tests.support.waiting import wait_until


def test_timers_are_listed_counted_and_purged_before_their_queue_exists(env, queue_name):
    wakeq("publish", queue_name, "--at", "2999-01-31T09:00+01:00", stdin='"late\\u001b"')
    wakeq("publish", queue_name, "--delay", 30 * 86_400, stdin="1\n2")
    soon, _, late = wakeq_json("scheduled", queue_name)["items"]
    assert (soon["item"], late["item"]) == (1, "late\x1b")
    assert datetime.fromisoformat(late["due_at"]) == datetime(2999, 1, 31, 8, tzinfo=UTC)
    wait = datetime.fromisoformat(soon["due_at"]) - datetime.now(UTC)
    assert round(wait / timedelta(days=1)) == 30
    assert "2999-01-31T08:00:00Z" in wakeq("scheduled", queue_name).stdout
    assert wakeq_json("top", queue_name, "--once")["queues"][0]["scheduled"] == 3
    assert "2 of them in timers" in refusal("purge", queue_name)
    assert wakeq_json("purge", queue_name, "--yes")["messages"] == 2
    assert "There is no queue" in refusal("scheduled", queue_name)


def test_a_time_in_the_past_means_now(embedded, queue_name):
    wakeq("publish", queue_name, "--at", "2001-01-01T00:00Z", stdin="1")
    assert [each["item"] for each in wakeq_json("peek", queue_name)] == [1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--at", "2999-01-31T09:00"], "'2999-01-31T09:00' has no offset"),
        (["--at", "tomorrow"], "ISO 8601"),
        (["--at", "2999-01-31T09:00Z", "--delay", 5], "not both"),
        (["--delay", 8 * 86_400, "--records", "none"], "at most 7 days while records"),
    ],
)
def test_a_bad_time_is_refused_and_nothing_is_stored(embedded, queue_name, options, cause):
    assert cause in refusal("publish", queue_name, *options, stdin="1", code=2)
    with Admin() as admin:
        assert not admin.depth(Queue(queue_name)).messages


def test_top_shows_a_pause_and_a_timer_and_comes_to_rest_on_both(embedded, queue_name):
    with Running("top", queue_name, "--json") as top, Publisher() as publisher:

        def shows(**facts):
            return facts.items() <= json.loads(top.lines[-1])["queues"][0].items()

        top.saying('"link":"up"')
        publisher.publish(Queue(queue_name), 1)
        publisher.publish(Queue(queue_name), 2, delay=3600)
        assert wakeq_json("pause", queue_name)["paused"]
        assert f"{queue_name} (paused)" in wakeq("top", queue_name, "--once").stdout
        wait_until(lambda: shows(items=2, scheduled=1, paused=True, at_rest=True), 40)
        wakeq("resume", queue_name)
        wait_until(lambda: shows(paused=False, at_rest=False))


def test_pausing_refuses_a_mistyped_queue_and_needs_records(embedded, queue_name):
    wakeq("publish", queue_name, stdin="1")
    assert "There is no queue" in refusal("pause", "mistyped")
    assert "needs records" in refusal("pause", queue_name, "--records", "none")
