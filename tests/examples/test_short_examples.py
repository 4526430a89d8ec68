"""The quickstart, the web app and the Event Grid consumer, each by its documented command."""

import base64
import json
import os
import re
import signal

import psutil
import pytest
from azure.storage.queue import QueueClient

from examples.event_grid import worker as event_grid
from listener.testing import Harness
from tests.examples.running import post, run, started
from tests.support.waiting import wait_until

GUNICORN = (
    "gunicorn examples.fastapi_app.web:app --preload --workers 2 "
    "--worker-class uvicorn_worker.UvicornWorker --no-control-socket --bind 127.0.0.1:0"
)
on_azure = pytest.mark.parametrize("env", ["azure"], indirect=True)


def check_quickstart(folder):
    with started("examples.quickstart.worker", cwd=folder) as worker:
        assert run("examples.quickstart.publish", cwd=folder).returncode == 0
        worker.wait_for("billed", times=5)
        assert worker.stop() == 0
    billed = [("a", 5), ("b", 7), ("c", 1), ("c", 2), ("c", 3)]
    assert sorted(worker.lines()) == [f"billed {who!r} {cents} cents" for who, cents in billed]


def test_the_quickstart_needs_no_settings(tmp_path):
    check_quickstart(tmp_path)
    assert (tmp_path / ".wakeq").is_dir()


@on_azure
def test_the_quickstart_moves_to_azure_by_its_settings(env, tmp_path):
    check_quickstart(tmp_path)
    assert not (tmp_path / ".wakeq").exists()


@on_azure
def test_each_forked_web_process_publishes_and_closes(env, tmp_path):
    with (
        started("examples.fastapi_app.worker", cwd=tmp_path) as worker,
        started(*GUNICORN.split(), cwd=tmp_path) as server,
    ):
        port = int(re.search(r"127.0.0.1:(\d+)", server.wait_for("Listening at")[0])[1])
        server.wait_for("startup complete", times=2)
        expected = []
        for other in psutil.Process(server.process.pid).children():
            other.send_signal(signal.SIGSTOP)  # So that the request goes to its sibling.
            try:
                wait_until(lambda other=other: other.status() == psutil.STATUS_STOPPED)
                status, reply = post(port, {"product": "tea", "quantity": 2})
            finally:
                other.send_signal(signal.SIGCONT)
            assert status == 202
            expected.append(f"order {reply['id']}: shipping 2 of 'tea'")
        assert post(port, {"product": "tea", "quantity": 0})[0] == 422
        assert sorted(worker.wait_for("shipping", times=2)) == sorted(expected)
        assert server.stop() == 0
    assert len(server.lines("shutdown complete")) == 2
    assert not server.lines("Traceback") + server.lines("Unclosed")


def test_the_event_grid_example_needs_no_account(tmp_path):
    assert run("examples.event_grid.publish", cwd=tmp_path).returncode == 0
    with started("examples.event_grid.worker", cwd=tmp_path) as worker:
        assert worker.wait_for("new blob") == [
            "new blob 'https://shop.example/photos/tea.jpg', 524288 bytes"
        ]


@on_azure
def test_blob_events_arrive_in_either_schema_with_no_trigger(env, tmp_path, monkeypatch):
    monkeypatch.setenv("POLL_SECONDS", "0.2")
    created, deleted = "Microsoft.Storage.BlobCreated", "Microsoft.Storage.BlobDeleted"
    events = [
        {"id": "1", "eventType": deleted, "data": {"url": "gone"}},
        {"id": "2", "eventType": created, "data": {"url": "a", "contentLength": 1}, "topic": "t"},
        {
            "id": "3",
            "type": created,
            "specversion": "1.0",
            "data": {"url": "b", "contentLength": 2},
        },
    ]
    storage = os.environ["WAKEQ_STORAGE"]
    with QueueClient.from_connection_string(
        storage, "blob-events", api_version="2024-08-04"
    ) as queue:
        queue.create_queue()
        with started("examples.event_grid.worker", cwd=tmp_path) as worker:
            for event in events:
                queue.send_message(base64.b64encode(json.dumps(event).encode()).decode())
            worker.wait_for("new blob", times=2)
            wait_until(lambda: not queue.get_queue_properties().approximate_message_count)
    assert sorted(worker.lines()) == ["new blob 'a', 1 bytes", "new blob 'b', 2 bytes"]


def test_the_event_grid_worker_keeps_looking_when_no_trigger_comes():
    with Harness(event_grid.app) as harness:
        harness.advance(60)
        state = event_grid.app[event_grid.blob_events].query_state
        before = state().requests
        harness.advance(60)
        assert state().requests > before
