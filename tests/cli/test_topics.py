"""Topics and their subscribers, in every command that meets them."""

from pathlib import Path

import pytest

from pubsub import Admin, Publisher, Queue, Topic
from tests.cli.command import refusal, wakeq, wakeq_json

WORKER = """
from wakeq import Listener, Topic

app = Listener({options})

@app.on(Topic({topic!r}).subscriber("billing", shards=2), output=Topic({topic!r} + "-paid"))
def bill(order): ...
"""


@pytest.fixture
def topic(queue_name):
    return Topic(queue_name)


def subscribe(topic, *names):
    with Admin() as admin:
        for name in names:
            admin.add_subscriber(topic.subscriber(name), wait=False)


def test_a_publish_reaches_each_subscriber_and_commands_name_them(env, topic):
    subscribe(topic, "billing", "mail")
    billing, mail = f"{topic.name}/billing", f"{topic.name}/mail"
    assert f"2 items to topic {topic.name!r}" in wakeq("publish", topic.name, stdin="1\n2").stdout
    wakeq("publish", mail, stdin="3")
    listed = [each for each in wakeq_json("topics") if each["topic"] == topic.name]
    assert {each["subscriber"]: each["items"] for each in listed} == {"billing": 2, "mail": 3}
    assert [each["item"] for each in wakeq_json("peek", billing)] == [1, 2]
    shown = wakeq_json("top", topic.name, "--once")["queues"]
    assert [each["subscriber"] for each in shown] == [billing, mail]
    assert f"{billing}, {mail}" in refusal("dead", "list", topic.name)


def test_a_name_that_is_both_a_queue_and_a_topic_is_never_guessed(embedded, topic):
    assert "no subscriber" in refusal("publish", topic.name, "--to", "topic", stdin="1")
    subscribe(topic, "billing")
    wakeq("publish", topic.name, "--to", "queue", stdin="1")
    assert "--to queue or --to topic" in refusal("publish", topic.name, stdin="2")
    wakeq("publish", topic.name, "--to", "topic", stdin="3")
    with Admin() as admin:
        assert [each.body for each in admin.peek(Queue(topic.name))] == [b"1"]
        assert [each.body for each in admin.peek(topic.subscriber("billing"))] == [b"3"]


def test_the_option_for_the_bus_topic_is_not_mistaken_for_a_topic(embedded, topic):
    subscribe(topic, "billing")
    mistaken = "publish", "--topic", topic.name, "items.jsonl"
    assert f"run `wakeq publish {topic.name} FILE`" in refusal(*mistaken, code=2)


def test_a_mistyped_subscriber_gets_no_items(embedded, topic):
    subscribe(topic, "billing")
    assert "There is no subscriber" in refusal("publish", f"{topic.name}/biling", stdin="1")
    assert "There is no subscriber" in refusal("topics", "remove", f"{topic.name}/biling", "-y")


def test_removing_asks_first_and_keeps_what_was_collected(embedded, topic):
    subscribe(topic, "billing", "mail")
    with Publisher() as publisher:
        publisher.publish(topic, 1)
    mail = f"{topic.name}/mail"
    assert "1 item and 0 dead letters will stay" in refusal("topics", "remove", mail)
    wakeq("topics", "remove", mail, "--yes")
    printed = wakeq("topics").stdout
    assert f"{topic.name}/billing" in printed and mail not in printed
    assert len(wakeq_json("peek", mail)) == 1


def test_provision_adds_subscribers_and_doctor_names_an_output_with_none(embedded, folder, topic):
    Path("worker.py").write_text(WORKER.format(topic=topic.name, options="create=False"))
    made = wakeq_json("provision", "worker:app")
    assert made["entities"]["subscribers"] == [f"{topic.name}/billing"] and made["live_in"]
    assert f"{topic.name}-paid" not in made["entities"]["queues"]
    senders = {
        each["who"]: each["on"] for each in made["roles"] if "Message Sender" in each["role"]
    }
    assert senders == {
        "publisher": [f"every subscriber's queue of {topic.name}"],
        "listener": [f"every subscriber's queue of {topic.name}-paid"],
    }
    with Admin() as admin:
        assert [each.queue.shards for each in admin.subscribers(topic)] == [2]
    checks = wakeq_json("doctor", "worker:app", code=1)["checks"]
    [failed] = [each["detail"] for each in checks if each["outcome"] == "failed"]
    assert f"'{topic.name}-paid' has no subscriber" in failed
    subscribe(Topic(f"{topic.name}-paid"), "books")
    assert wakeq_json("doctor", "worker:app")["ok"]
