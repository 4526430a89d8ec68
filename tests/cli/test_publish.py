import base64
import json
import os
import queue
import re
import signal

import pytest

from pubsub import Admin, Publisher, Queue
from pubsub.settings import read_settings
from tests.cli.command import Running, refusal, wakeq, wakeq_json
from tests.support.waiting import wait_until
from triggers import EventBus


def bodies(name):
    with Admin(bus="none") as admin:
        return [item.body for item in admin.peek(Queue(name), 10_000)]


def depth(name):
    with Admin(bus="none") as admin:
        return admin.depth(Queue(name))


def test_a_file_is_packed_over_the_queues_shards_and_kept_exact(env, queue_name, folder):
    with Publisher() as publisher:
        publisher.publish_many(Queue(queue_name, shards=3), [0] * 3000)
    lines = [f'{{"n": {10**30 + n}, "price": 1.10}}'.encode() for n in range(3000)]
    (folder / "items.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    with EventBus(read_settings().bus) as bus:
        heard = queue.SimpleQueue()
        bus.subscribe(heard.put)
        assert wakeq_json("publish", queue_name, "items.jsonl")["stored"] == 3000
        assert heard.get(timeout=20).shards == 3
    assert sorted(bodies(queue_name)) == [*[b"0"] * 3000, *lines]
    assert depth(queue_name).messages < 20


def test_a_bad_line_says_what_was_stored_and_how_to_resume(embedded):
    message = refusal("publish", "jobs", stdin="1\n\n2\n{oops\n4\n")
    assert "Line 4" in message and "Stored 2 items" in message and "--skip 2" in message
    wakeq("publish", "jobs", "--skip", 2, stdin="1\n\n2\n3\n4\n")
    assert sorted(bodies("jobs")) == [b"1", b"2", b"3", b"4"]


def test_delay_shards_and_no_pack_shape_the_messages(embedded):
    wakeq("publish", "jobs", "--delay", 60, "--no-pack", "--shards", 2, stdin="1\n" * 200)
    assert (depth("jobs").messages, depth("jobs").shards, bodies("jobs")) == (200, 2, [])


async def test_a_bare_format_writes_one_item_a_message_and_refuses_a_big_one(embedded):
    stdin = '{"a":1}\n' + json.dumps("x" * 70_000)
    message = refusal("publish", "jobs", "--format", "base64", stdin=stdin)
    assert "Item 2 was refused" in message and "Stored 1 item " in message
    store, _ = read_settings().storage.connect()
    assert [base64.b64decode(m.text) for m in await store.peek("jobs", 32)] == [b'{"a":1}']
    await store.close()


def test_a_slow_pipe_is_published_as_it_comes_and_ctrl_c_tells_how_far(embedded):
    with Running("publish", "jobs") as publishing:
        publishing.send('{"a":1}\n')
        wait_until(lambda: bodies("jobs"))
        publishing.process.send_signal(signal.SIGINT)
        assert publishing.wait() == 1
    assert len(publishing.lines) == 1 and "Interrupted. Stored 1 item " in publishing.lines[0]


def test_a_sender_that_may_not_count_can_publish(proxy, queue_name, monkeypatch):
    monkeypatch.setenv("WAKEQ_STORAGE", proxy.connection_string)
    proxy.refuse(403, "AuthorizationPermissionMismatch")
    wakeq("publish", queue_name, "--bus", "none", stdin="1")
    assert bodies(queue_name) == [b"1"]


def test_items_with_no_trigger_are_reported_as_stored(embedded, standin):
    wrong_key = re.sub("SharedAccessKey=[^;]+", "SharedAccessKey=s3cret", standin.connection_string)
    message = refusal("publish", "jobs", "--bus", wrong_key, stdin="1\n2\n")
    assert "Stored 2 items" in message and "wakeq notify jobs" in message
    assert "s3cret" not in message and len(bodies("jobs")) == 2


def test_a_missing_file_is_named(embedded, folder):
    assert "Cannot read nothing.json" in refusal("publish", "jobs", "nothing.json")
    assert not os.path.exists(os.environ["WAKEQ_STORAGE"])


def test_notify_sends_a_trigger(env, queue_name):
    with EventBus(read_settings().bus) as bus:
        heard = queue.SimpleQueue()
        bus.subscribe(heard.put)
        wakeq("notify", queue_name, "--items", 500)
        trigger = heard.get(timeout=20)
    assert (trigger.queue_name, trigger.payload_size, trigger.cover) == (queue_name, 500, 10)


def test_headers_go_on_every_item_and_peek_shows_them(embedded):
    wakeq("publish", "jobs", stdin="0")
    assert "Headers" not in wakeq("peek", "jobs").stdout
    wakeq("publish", "jobs", "--header", "tenant=acme", "--header", "query=a=b", stdin="1\n2")
    headers = {"tenant": "acme", "query": "a=b"}
    assert [each.get("headers") for each in wakeq_json("peek", "jobs")] == [None, headers, headers]
    assert wakeq("peek", "jobs").stdout.count('{"tenant":"acme","query":"a=b"}') == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--header", "s3cret"], "NAME=VALUE"),
        (["--header", "=s3cret"], "must not be empty"),
        (["--header", "a=s3cret", "--header", "a=2"], "'a' is given twice"),
        (["--header", "a=" + "s3cret" * 1000], "limit"),
        (["--header", "a=s3cret", "--format", "json"], "--format json cannot carry headers"),
    ],
    ids=["no value", "no name", "twice", "too long", "bare format"],
)
def test_a_bad_header_is_refused_before_anything_is_stored(folder, arguments, message):
    line = refusal("publish", "jobs", "--storage", "./data", *arguments, stdin="1", code=2)
    assert message in line and "s3cret" not in line
    assert not (folder / "data").exists()
