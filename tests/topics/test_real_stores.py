"""A topic on the embedded store and on Azurite."""

import uuid

import pytest

from pubsub.topics import Topic
from wakeq import Admin, Publisher


@pytest.fixture(params=["embedded", "azurite"])
def storage(request, tmp_path):
    if request.param == "embedded":
        return str(tmp_path)
    return request.getfixturevalue("azurite").connection_string


def test_each_subscriber_gets_small_large_and_delayed_items(storage):
    topic = Topic(f"t{uuid.uuid4().hex}", str)
    subscribers = [topic.subscriber("first"), topic.subscriber("x" * 63, shards=2)]
    settings = {"storage": storage, "bus": "none"}
    with Admin(**settings) as admin, Publisher(**settings) as publisher:
        for subscriber in subscribers:
            admin.add_subscriber(subscriber, wait=False)
        ids = {publisher.publish(topic, item) for item in ("small", "x" * 2_000_000)}
        later = publisher.publish(topic, "later", delay=3600)
        assert topic.name in [one.name for one in admin.topics()]
        assert [one.depth.items for one in admin.subscribers(topic)] == [3, 3]
        for subscriber in subscribers:
            waiting = admin.peek(subscriber)
            assert {one.id for one in waiting} == ids
            assert [one.blob.split("/")[0] for one in waiting if one.blob] == [subscriber.name]
            assert [one.id for one in admin.scheduled(subscriber).items] == [later]
