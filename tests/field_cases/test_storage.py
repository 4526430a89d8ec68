"""Cases about Azure Storage, through its real SDK."""

import base64
import json
import os

import pytest
from azure.storage.queue import QueueClient

pytestmark = pytest.mark.usefixtures("azure")


@pytest.fixture
def stranger(azure, queue):
    """A producer that is not wakeq."""
    with QueueClient.from_connection_string(
        os.environ["WAKEQ_STORAGE"], queue.name, api_version="2024-08-04"
    ) as client:
        client.create_queue()
        yield client


def test_one_unreadable_message_among_32_is_kept_whole_with_its_reason(
    stranger, listen, admin, queue
):
    garbage = '{"n": 16, "cut short: <é>'
    for n in range(32):
        stranger.send_message(garbage if n == 16 else json.dumps({"n": n}))
    listener = listen().wait_asleep()
    assert sorted(listener.records("done")) == [n for n in range(32) if n != 16]
    (letter,) = admin.dead_letters(queue)
    assert letter.body.decode() == garbage
    assert "neither a wakeq message, JSON, nor base64" in letter.reason


def test_an_event_as_text_and_as_base64_is_the_same_item(stranger, listen):
    event = {"eventType": "BlobCreated", "subject": "/a&b/é.txt", "data": {"size": 5}}
    text = json.dumps({"n": event}, ensure_ascii=False)
    stranger.send_message(text)
    stranger.send_message(base64.b64encode(text.encode()).decode())
    assert listen().wait_for("done", 2) == [event, event]


def test_the_root_logger_at_info_gets_no_line_per_request(proxy, listen, publisher, queue, caplog):
    caplog.set_level("INFO")
    publisher.publish_many(queue, ({"n": n} for n in range(50)), pack=False)
    listener = listen(level="INFO")
    listener.wait_for("done", 50)
    lines = listener.stop().log.splitlines()
    assert proxy.requests() > 100
    assert len(lines) + len(caplog.records) < 10, lines
    assert all(line.startswith("INFO:wakeq.") for line in lines)
