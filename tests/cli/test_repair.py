"""peek, purge, clear-orphans and the dead commands."""

import asyncio
import json
import os
import subprocess
from collections import Counter

from pubsub import Admin, Publisher, Queue
from pubsub.codec import RawJson
from pubsub.connection import Connection
from pubsub.queue_client import POISON
from pubsub.settings import read_settings
from pubsub.wire import Death, Pack
from tests.cli.command import WAKEQ, refusal, wakeq, wakeq_json

HOSTILE = "[bold]:smile:\x1b[2J\x9b\u202e[/nope]"
LARGE = json.dumps(os.urandom(60_000).hex()).encode()


def bury(name, letters, reason="no good", headers=None):
    async def put():
        connection = Connection(read_settings(bus="none"), Counter())
        stored = connection.queue_client(Queue(name))
        await stored.create(0)
        for item_id, body in letters.items():
            pack = Pack(
                [item_id], 1e9, [body], headers and [headers], attempts=5, death=Death(reason, 1e9)
            )
            await stored.put_pack(POISON, pack)
        await connection.close()

    asyncio.run(put())


def test_peek_consumes_nothing_and_purge_leaves_only_orphans_to_clear(env, queue_name):
    queue = Queue(queue_name, RawJson, shards=2)
    with Publisher(bus="none") as publisher:
        publisher.publish_many(queue, [b'{"n":1.10}', LARGE], pack=False)
    printed = wakeq("peek", queue_name, "--json").stdout
    assert '"item":{"n":1.10}' in printed and '"blob":' in printed
    assert wakeq_json("purge", queue_name, "--yes")["messages"] == 2
    assert wakeq_json("clear-orphans", queue_name, "--older-than", 0)["blobs"] == 1
    with Admin(bus="none") as admin:
        assert admin.depth(queue).messages == 0


def test_dead_letters_are_listed_shown_redriven_and_purged(env, queue_name):
    bury(queue_name, {"a": b"1", "b": LARGE, "c": b"not json", "d": b"4"})
    listed = {each["id"]: each for each in wakeq_json("dead", "list", queue_name)}
    assert (listed["a"]["item"], listed["a"]["reason"]) == (1, "no good")
    assert listed["c"]["text"] == "not json"
    assert LARGE.decode() in wakeq("dead", "show", queue_name, "b").stdout
    assert wakeq_json("dead", "redrive", queue_name, "a", "d")["redriven"] == 2
    assert wakeq_json("dead", "purge", queue_name, "--all", "--yes")["deleted"] == 2
    with Admin(bus="none") as admin:
        assert sorted(item.id for item in admin.peek(Queue(queue_name))) == ["a", "d"]
        assert admin.dead_letters(Queue(queue_name)) == []


def test_nothing_is_deleted_or_moved_on_doubt(embedded):
    bury("jobs", {"a": b"1"})
    with Publisher() as publisher:
        publisher.publish(Queue("jobs"), 1)
    assert "--yes" in refusal("purge", "jobs", stdin="y\n")
    assert "--all" in refusal("dead", "purge", "jobs", "--yes", code=2)
    assert "'typo'" in refusal("dead", "redrive", "jobs", "a", "typo")
    assert "no queue 'jbos'" in refusal("purge", "jbos", "--yes")
    with Admin() as admin:
        depth = admin.depth(Queue("jobs"))
    assert (depth.messages, depth.dead_letters) == (1, 1)


def test_users_text_reaches_the_terminal_as_text(embedded):
    body = json.dumps(HOSTILE + "\U0001f600", ensure_ascii=False).encode()
    bury("jobs", {HOSTILE: body}, HOSTILE)
    with Publisher() as publisher:
        publisher.publish(Queue("jobs", id=str), HOSTILE)
    for command in ["peek", "jobs"], ["dead", "list", "jobs"], ["dead", "show", "jobs", "--all"]:
        printed = wakeq(*command).stdout
        assert r"[bold]:smile:\x1b[2J\x9b\u202e[/nope]" in printed
        assert printed.replace("\n", "").isprintable()
    printed = wakeq("dead", "list", "jobs", "--json").stdout
    assert printed.isascii() and json.loads(printed)[0]["item"] == json.loads(body)


def test_a_dead_letters_headers_are_shown_as_text(embedded):
    bury("jobs", {"a": b"1"}, headers={"tenant": HOSTILE})
    for command in ["dead", "list", "jobs"], ["dead", "show", "jobs", "a"]:
        printed = wakeq(*command).stdout
        assert '{"tenant":"[bold]:smile:' in printed and printed.replace("\n", "").isprintable()
        assert wakeq_json(*command)[0]["headers"] == {"tenant": HOSTILE}


def test_a_closed_pipe_is_quiet(embedded):
    bury("jobs", {"a": b"1"})
    for form in [], ["--json"]:
        reader, writer = os.pipe()
        os.close(reader)
        command = [*WAKEQ, "dead", "list", "jobs", *form]
        assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr == b""
        os.close(writer)


def test_dead_letters_that_another_reader_hides_are_not_passed_over_in_silence(embedded):
    bury("jobs", {"a": b"1", "b": b"2"})
    assert wakeq("dead", "list", "jobs").stderr == ""

    async def lease():
        store, _ = read_settings().storage.connect()
        await store.lease("jobs-poison", 1, 600)
        await store.close()

    asyncio.run(lease())
    for command in ["list", "jobs"], ["redrive", "jobs", "--all"]:
        assert "Storage counts 1 more dead letter" in wakeq("dead", *command).stderr


def test_a_long_purge_shows_its_progress(proxy, queue_name):
    settings = "--storage", proxy.connection_string, "--bus", "none"
    wakeq("publish", queue_name, "--no-pack", *settings, stdin="1\n2")
    proxy.clear_slowly(2)
    done = wakeq("purge", queue_name, "--yes", "--json", *settings)
    assert "about 2 messages left" in done.stderr and json.loads(done.stdout)["messages"] == 2
