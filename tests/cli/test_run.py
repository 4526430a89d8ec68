import http.client
import json
import os
import signal
import socket
from contextlib import closing

import psutil
import pytest
from azure.storage.queue import QueueClient
from prometheus_client.parser import text_string_to_metric_families

from pubsub import Publisher, Queue
from tests.cli.command import Running, refusal, wakeq
from tests.support.waiting import wait_until


def publish(name, *items):
    with Publisher() as publisher:
        publisher.publish_many(Queue(name), items, pack=False)


def port_of(running):
    return int(running.saying("on http://127.0.0.1:").rpartition(":")[2])


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def health(port):
    return json.loads(get(port, "/health")[1])


def samples(port, name):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return [sample for family in families for sample in family.samples if sample.name == name]


def handled(port):
    return sum(sample.value for sample in samples(port, "wakeq_items_handled_total"))


def test_run_handles_items_serves_its_figures_and_stops_cleanly(env, write_worker, queue_name):
    write_worker()
    with Running("run", "worker:app", "--port", 0) as running:
        port = port_of(running)
        publish(queue_name, "one", "bad")
        running.saying("handled one")
        wait_until(lambda: handled(port) == 1 and health(port)["status"] == "ok")
        wait_until(lambda: samples(port, "wakeq_dead_letters_total")[0].value == 1)
        [latencies] = samples(port, "wakeq_latency_seconds_count")
        assert (latencies.value, latencies.labels["messaging_destination_name"]) == (2, queue_name)
        assert get(port, "/health")[0] == 200 and get(port, "/other")[0] == 404
        assert running.stop() == 0


def test_health_and_metrics_make_no_storage_request(proxy, write_worker, folder, queue_name):
    write_worker(listener="min_interval=600")
    with QueueClient.from_connection_string(
        proxy.connection_string, queue_name, api_version="2024-08-04"
    ) as client:
        client.create_queue()  # So that starting takes exactly one read and two counts.
    settings = ["--storage", proxy.connection_string, "--bus", "none"]
    with Running("run", "worker.py", "--port", 0, *settings) as running:
        port = port_of(running)
        wait_until(lambda: proxy.counts()["count"] >= 2 and proxy.counts()["lease"])
        before = proxy.requests()
        for _ in range(20):
            assert health(port)["status"] == "ok" and samples(port, "wakeq_state")
        assert proxy.requests() == before


def test_a_blocked_event_loop_is_reported_as_stuck(embedded, write_worker, queue_name):
    write_worker()
    with open("worker.py", "a") as worker:
        worker.write("@app.on(Queue('blocking'))\nasync def block(item):\n")
        worker.write("    print('blocked', flush=True)\n    input()\n")
    publish("blocking", 1)
    with Running("run", "worker:app", "--port", 0) as running:
        port = port_of(running)
        running.saying("blocked")
        status, body = get(port, "/health")
        assert (status, json.loads(body)["status"]) == (503, "stuck")
        running.send("\n")
        wait_until(lambda: health(port)["status"] == "ok")


def test_metrics_are_served_beside_a_users_own_provider(embedded, write_worker, folder, queue_name):
    write_worker()
    with open("worker.py", "a") as worker:
        worker.write("from opentelemetry import metrics\n")
        worker.write("from opentelemetry.sdk.metrics import MeterProvider\n")
        worker.write("metrics.set_meter_provider(MeterProvider())\n")
    publish(queue_name, "one")
    with Running("run", "worker:app", "--port", 0) as running:
        assert wait_until(lambda: handled(port_of(running))) == 1


def test_processes_share_one_port_and_a_dead_one_is_replaced(embedded, write_worker, queue_name):
    write_worker()
    with Running("run", "worker:app", "--processes", 2, "--port", 0) as running:
        port = port_of(running)

        def pids():
            found = health(port)
            return found["status"] == "ok" and {each["pid"] for each in found["processes"]}

        first = wait_until(pids)
        os.kill(victim := min(first), signal.SIGKILL)
        second = wait_until(lambda: (found := pids()) and victim not in found and found)
        publish(queue_name, *range(10))
        wait_until(lambda: handled(port) == 10)
        labels = {int(s.labels["process"]) for s in samples(port, "wakeq_items_handled_total")}
        assert labels == second and len(second) == 2
        assert running.stop() == 0
    assert not any(map(psutil.pid_exists, second))


@pytest.mark.parametrize("options", [[], ["--processes", 2]])
def test_until_empty_runs_what_is_due_and_exits(embedded, write_worker, queue_name, options):
    write_worker()
    publish(queue_name, "one", "bad", "two")
    wakeq("publish", queue_name, "--delay", 3600, stdin='"later"')
    printed = wakeq("run", "worker:app", "--until-empty", *options).stdout
    assert printed.count("handled") == 2 and "one" in printed and "two" in printed


@pytest.mark.parametrize("options", [[], ["--processes", 2]])
def test_until_empty_fails_if_a_signal_ends_it_first(embedded, write_worker, options):
    write_worker(listener="shutdown_timeout=0")
    with open("worker.py", "a") as worker:
        worker.write("import asyncio\n@app.on(Queue('slow'))\nasync def slow(item):\n")
        worker.write("    print('began', flush=True)\n    await asyncio.Event().wait()\n")
    publish("slow", 1)
    with Running("run", "worker:app", "--until-empty", *options) as running:
        running.saying("began")
        assert running.stop() == 1 and "before the queues were empty" in running.lines[-1]


def test_until_empty_fails_if_a_process_does_and_restarts_none(embedded, write_worker):
    write_worker()
    with open("worker.py", "a") as worker:
        worker.write("import os\napp.on_startup(lambda: os._exit(3))\n")
    log = wakeq("run", "worker:app", "--until-empty", "--processes", 2, code=1).stderr
    assert log.count("ended with status 3") == 2 and "2 of 2 processes failed" in log


def test_reload_runs_the_changed_code(embedded, write_worker, folder, queue_name):
    write_worker()
    with Running("run", "worker:app", "--reload") as running:
        running.saying("link is up")
        worker = folder / "worker.py"
        worker.write_text(worker.read_text().replace("handled", "changed"))
        running.saying("link is up", times=2)
        publish(queue_name, "one")
        assert running.saying("changed one")
        assert not (folder / "__pycache__").exists()  # It could hide an edit in the same second.
        assert running.stop() == 0


def test_processes_may_not_share_a_named_subscription(embedded, standin, write_worker):
    write_worker(listener="subscription='mine'")
    arguments = "--processes", 2, "--bus", standin.connection_string
    assert "take each other's triggers" in refusal("run", "worker:app", *arguments)


def test_a_port_in_use_is_one_line(embedded, write_worker):
    write_worker()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot serve" in refusal("run", "worker:app", "--port", taken.getsockname()[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["wroker:app"], "no module 'wroker'"),
        (["worker:ap"], "try worker:app"),
        (["worker:app", "--processes", 2], "No storage is named"),
        (["worker:app", "--topic", "other"], "--topic cannot apply"),
    ],
)
def test_a_listener_that_cannot_start_says_why(write_worker, arguments, message):
    write_worker(listener="topic='mine'")
    assert message in refusal("run", *arguments)
