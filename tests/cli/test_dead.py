"""Selecting dead letters, seeing why they died, and editing their items."""

import os

import pytest

from pubsub import Admin, Publisher, Queue
from tests.cli.command import refusal, wakeq, wakeq_json

WORKER = """
from pydantic import BaseModel
from wakeq import Listener, Queue

class Charge(BaseModel):
    cents: int

app = Listener()

@app.on(Queue({name!r}, Charge), max_attempts=2, retry_delay=0)
def bill(charge):
    raise (KeyError("vat") if charge.cents > 1 else OSError("\\x1b[2J\\nid:       forged"))
"""


@pytest.fixture
def ids(embedded, folder, queue_name):
    """Of one letter that died of an OSError, and then two that died of a KeyError."""
    (folder / "worker.py").write_text(WORKER.format(name=queue_name))
    with Publisher() as publisher:
        ids = [publisher.publish(Queue(queue_name), {"cents": cents}) for cents in (1, 2, 3)]
    wakeq("run", "worker:app", "--until-empty")
    return ids


def test_a_reason_and_an_age_select_what_is_listed_redriven_and_purged(ids, queue_name):
    listed = wakeq_json("dead", "list", queue_name, "--reason", "KeyError")
    assert {each["id"] for each in listed} == set(ids[1:])
    assert "is empty" in refusal("dead", "purge", queue_name, "--reason", "", "-y", code=2)
    assert "Delete 2 dead letters" in refusal("dead", "purge", queue_name, "--reason", "vat")
    assert wakeq_json("dead", "purge", queue_name, "--older-than", 3600, "-y")["deleted"] == 0
    assert wakeq_json("dead", "redrive", queue_name, "--reason", "vat")["redriven"] == 2
    assert wakeq_json("dead", "purge", queue_name, "--older-than", 0, "-y")["deleted"] == 1


def test_show_gives_the_traceback_host_and_history_as_text(ids, queue_name):
    printed = wakeq("dead", "show", queue_name, ids[0]).stdout
    assert "in bill" in printed and os.uname().nodename in printed and "history:" in printed
    assert "\x1b" not in printed and "\nid:" not in printed
    [shown] = wakeq_json("dead", "show", queue_name, ids[0])
    assert len(shown["history"]) == 2 and shown["pid"] and "OSError" in shown["traceback"]


def test_an_edited_item_is_checked_before_anything_changes(ids, queue_name):
    redrive, app = ("dead", "redrive", queue_name), ("--app", "worker:app")
    assert "exactly one id" in refusal(*redrive, "--all", "--item", "1", code=2)
    assert "not JSON" in refusal(*redrive, ids[0], "--item", "{cents: 5}", code=2)
    assert "infinity" in refusal(*redrive, ids[0], "--item", '{"cents": 1e999}', code=2)
    assert "cents" in refusal(*redrive, ids[0], "--item", '{"cents": "many"}', *app)
    wakeq(*redrive, ids[0], "--item", '{"cents": 5}', *app)
    wakeq(*redrive, ids[1], "--item", '{\n"cents": 1.10}')
    with Admin() as admin:
        waiting = {each.id: each.body for each in admin.peek(Queue(queue_name))}
    assert waiting == {ids[0]: b'{"cents":5}', ids[1]: b'{"cents": 1.10}'}
