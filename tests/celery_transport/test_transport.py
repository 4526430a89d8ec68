"""The transport in this process: names, settings, and messages that Celery did not send."""

import socket
import uuid
from datetime import UTC, datetime, timedelta

import kombu
import pytest
from celery import Celery
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.celery_transport.rig import Site
from tests.support.waiting import wait_until
from wakeq import ConfigurationError, Publisher
from wakeq.celery import queue_for


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


def test_a_name_that_azure_allows_is_kept():
    assert queue_for("celery").name == "celery"


def test_a_changed_name_is_the_same_in_every_version():
    assert queue_for("Orders.high_priority").name == "orders-high-priority-40976d924f11"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text())
def test_no_two_names_share_a_queue_or_its_dead_letters(name):
    queue = queue_for(name)
    names = {name, name.upper(), f"{name}.", f"{name}_", queue.name, queue.poison_name}
    queues = [queue_for(one) for one in {*names, queue.shard_name(1)}]
    used = [one for queue in queues for one in (queue.name, queue.poison_name)]
    assert len(set(used)) == len(used)


def test_an_app_with_no_broker_url_uses_the_variables_and_no_amqp_port(tmp_path, monkeypatch):
    def connect(self, address):
        raise AssertionError(f"it tried to connect to {address}")

    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", connect)
    with Celery(set_as_current=False, broker_transport="wakeq.celery:Transport") as app:
        app.send_task("anything")
        with app.connection() as connection:
            assert connection.as_uri() == "wakeq://embedded"
        assert app.control.purge() == 1


@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({}, ConfigurationError, "No storage is named"),
        ({"visibility_timeout": 5}, ConfigurationError, "'visibility_timeout'.*lease"),
        ({"lease": 0}, ValueError, "lease"),
    ],
)
def test_bad_settings_are_refused_by_name(options, error, reason):
    connection = kombu.Connection(transport="wakeq.celery:Transport", transport_options=options)
    with pytest.raises(error, match=reason):
        connection.connect()


def test_a_task_for_a_queue_named_like_an_rpc_reply_queue_is_refused(site):
    with pytest.raises(ConfigurationError, match="bare UUID"):
        site["note"].apply_async(["lost"], queue=str(uuid.uuid4()))


def test_an_item_that_is_no_celery_message_becomes_a_dead_letter(site):
    with Publisher(**site.options) as publisher:
        publisher.publish(site.queue, {"not": "a task"})
    with site.app.connection() as connection, site.app.amqp.TaskConsumer(connection):
        connection.drain_events(timeout=30)
        (letter,) = wait_until(lambda: site.admin.dead_letters(site.queue))
    assert "not a Celery message" in letter.reason


def test_a_task_that_arrives_before_its_eta_goes_back_to_storage(site):
    eta = datetime.now(UTC) + timedelta(seconds=50)
    with Publisher(**site.options) as publisher:
        publisher.publish(site.queue, {"headers": {"eta": eta.isoformat()}})
    with site.app.connection() as connection:
        assert connection.default_channel.basic_get(site.name) is None
    assert site.admin.depth(site.queue).messages == 1
    assert not site.admin.peek(site.queue)


def test_headers_keep_their_types_and_an_unsettled_message_is_released_at_close(site):
    headers = {"at": datetime.now(UTC), "key": uuid.uuid4()}
    with site.app.connection() as connection:
        connection.Producer().publish("body", routing_key=site.name, headers=headers)
        message = connection.default_channel.basic_get(site.name)
        assert (message.payload, message.headers) == ("body", headers)
    assert [waiting.attempts for waiting in site.admin.peek(site.queue)] == [0]
