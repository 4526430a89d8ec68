"""What the dashboard refuses, and the cases that need no browser."""

import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from listener import Listener, Reject
from pubsub import Admin, Codec, Publisher, Queue
from pubsub.settings import read_settings
from tests.cli.command import Running, refusal
from tests.dashboard.rig import fetch, hosted, link, running, served, store_dead_letters
from tests.support.waiting import wait_until
from wakeq.dashboard import Dashboard
from wakeq.dashboard.history import STEP, Chart, History
from wakeq.dashboard.text import item_text, visible, why_not_editable

tasks = Queue("tasks")


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "wakeq"))
    app = Listener(max_idle=0.1)

    @app.on(tasks)
    def reject(item):
        raise Reject("no good")

    return app


@pytest.fixture
def admin(app):
    with Admin() as admin:
        yield admin


@pytest.fixture
def url(app):
    with served(app) as server:
        yield server.url


def fail(*letters):
    store_dead_letters(read_settings(), tasks, letters)


def test_every_request_needs_the_whole_token_and_a_local_host_name(url, admin):
    origin, token, _ = url.rsplit("/", 2)
    for prefix in "", f"/{token[:-1]}", f"/{token}x", "/%C3%A9":
        for path in "/", "/static/style.css", "/queues/tasks":
            assert fetch(origin + prefix + path).status == 403
        assert fetch(f"{origin}{prefix}/queues/tasks/pause", {}).status == 403
    assert fetch(url, headers={"Host": "rebound.example"}).status == 400
    assert fetch(url, headers={"Host": "localhost:1234"}).status == 200
    assert fetch(url.rstrip("/")).url == url
    assert not admin.is_paused(tasks)


def test_a_change_must_be_a_post_from_the_same_origin(url, admin):
    pause, origin = f"{url}queues/tasks/pause", url.rsplit("/", 2)[0]
    assert fetch(pause).status == 405
    for headers in (
        {},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": origin, "Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert fetch(pause, {}, headers).status == 403
    assert not admin.is_paused(tasks)
    fetch(pause, {}, {"Origin": origin})
    wait_until(lambda: admin.is_paused(tasks))


def test_every_answer_has_a_strict_policy(url):
    for path in "", "static/live.js", "missing":
        policy = fetch(url + path).headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and "*" not in policy


async def allow_reading(request):
    return "read"


@pytest.mark.parametrize(
    ("allow", "reading", "writing"),
    [
        (None, 403, 403),
        (lambda request: None, 403, 403),
        (lambda request: False, 403, 403),
        (lambda request: True, 500, 500),
        (lambda request: 1 / 0, 500, 500),
        (allow_reading, 200, 403),
    ],
)
def test_a_mounted_dashboard_grants_no_more_than_allow_says(app, admin, allow, reading, writing):
    dashboard = Dashboard(app, allow=allow)
    with hosted(Starlette(routes=[Mount("/q", dashboard)]), dashboard) as origin:
        assert fetch(f"{origin}/q/").status == reading
        assert fetch(f"{origin}/q/queues/tasks/pause", {}).status == writing
        assert fetch(f"{origin}/q/queues/tasks/dead/list", {}).status == writing
        assert fetch(f"{origin}/q/queues/tasks/purge").status == writing
    assert not admin.is_paused(tasks)


def test_wrong_arguments_are_named(app):
    with pytest.raises(TypeError, match="must be a Listener"):
        Dashboard("worker:app")
    with pytest.raises(TypeError, match="allow must be a function"):
        Dashboard(app, allow="write")


def test_nothing_is_destroyed_without_an_answer_to_the_question_as_it_now_stands(url, admin):
    with Publisher() as publisher:
        publisher.publish(tasks, 1)
    fail(("a", "Failed", b"1"), ("b", "Failed", b"2"))
    delete_group = link(f"{url}queues/tasks/dead", r"reasons/\w+/delete")
    for action in f"{url}queues/tasks/purge", f"{url}queues/tasks/dead/delete", delete_group:
        assert "Go back" in fetch(action, {}).text
        assert "Go back" in fetch(f"{action}?confirmed=yes").text
    assert "Delete 2 dead letters?" in fetch(delete_group, {"confirmed": 1}).text
    depth = admin.depth(tasks)
    assert (depth.items, depth.dead_letters) == (1, 2)


def test_an_edit_is_refused_if_it_would_overwrite_another_item_with_the_same_id(url, admin):
    fail(("a", "Failed", b"1"), ("a", "Failed", b"2"))
    letter = link(f"{url}queues/tasks/dead", r"letters/\w+")
    assert fetch(f"{letter}/edit", {"item": "3"}).status == 409
    assert "Delete 2 dead letters?" in fetch(f"{letter}/delete").text
    assert sorted(letter.item for letter in admin.dead_letters(tasks)) == [1, 2]


def test_an_item_in_a_blob_is_shown_without_a_lease(app, url, admin):
    large = "".join(f"{number:x}" for number in map(hash, map(str, range(12_000))))
    with Publisher() as publisher, running(app.serve, app.stop):
        publisher.publish(tasks, large)
        assert wait_until(lambda: admin.dead_letters(tasks))[0].blob
    letter = link(f"{url}queues/tasks/dead", r"letters/\w+")
    wait_until(lambda: large in fetch(letter).text)


def test_a_long_listing_shows_its_progress_and_excludes_another(proxy, queue_name):
    queue, place = Queue(queue_name), {"storage": proxy.connection_string, "bus": "none"}
    store_dead_letters(read_settings(**place), queue, [(str(n), "No", b"1") for n in range(33)])
    app = Listener(**place)
    app.on(queue)(lambda item: None)
    with served(app) as server:
        dead = f"{server.url}queues/{queue.name}/dead"
        list_all = link(dead, "/list")
        proxy.fail("503", times=10_000, operation="lease")
        fetch(list_all, {})
        wait_until(lambda: "0 of 33" in fetch(dead).text)
        assert fetch(f"{dead}/redrive", {}).status == 409
        proxy.heal()
        wait_until(lambda: "Listed 33 dead letters" in fetch(dead).text)


def test_it_never_reads_the_apps_own_subscription(standin, tmp_path, queue_name):
    place = {"storage": tmp_path, "bus": standin.connection_string, "topic": queue_name}
    for given, create in (None, False), ("dashboard", True):
        app = Listener(**place, create=create, subscription="worker")
        with served(app, subscription=given) as server:
            wait_until(lambda: ">Live<" in fetch(server.url).text)
            assert server.dashboard._state.connection.settings.bus.subscription == given


def test_it_disconnects_once_no_page_is_open_and_connects_again(app, monkeypatch):
    monkeypatch.setattr("wakeq.dashboard.app._LINGER", 0.5)
    with served(app) as server:
        for _ in range(2):
            assert fetch(server.url).status == 200
            wait_until(lambda: server.dashboard._state is None)


def test_json_is_indented_with_its_numbers_and_strings_as_they_were():
    body = rb'{"a":[1.10,12345678901234567890.5e1,{}],"b":"x\", {y}: [z]"}'
    lines = ["{", '  "a": [', "    1.10,", "    12345678901234567890.5e1,", "    {}", "  ],"]
    assert item_text(body, tasks).splitlines() == [*lines, r'  "b": "x\", {y}: [z]"', "}"]
    assert item_text(b"[1, 2", tasks) == "[1, 2"


@pytest.mark.parametrize("body", [b"\xff", b"codec:AA==", b'"?sig=abc"', b"1" * 300_000], ids=len)
def test_an_item_that_a_page_cannot_hold_exactly_is_not_editable(body):
    assert why_not_editable(body, tasks)


def test_an_item_of_a_users_codec_is_shown_decoded():
    queue = Queue("sets", codec=Codec(bytes, set))
    assert item_text(queue.codec.encode({1, 2}), queue) == "{1, 2}"


def test_controls_are_spelled_out_and_keys_hidden():
    assert visible("a\u202eb\ud800\n?sig=abc&x") == "a\\u202eb\\ud800\n?sig=***&x"


def test_a_chart_holds_an_idle_queues_depth_and_forgets_what_is_old():
    history = History()
    for step in range(1000):
        history.record(step * STEP, step, 2 * (step + 1))
    chart = Chart.of([history, history], since=0, now=1009 * STEP)
    assert len(chart.depths) == 150 and chart.depths[0] == 2 * 860
    assert chart.depths[-11:] == [2 * 999] * 11
    assert chart.triggers[-11:] == [4] + [0] * 10


def test_the_command_serves_this_machine_alone_and_stops_cleanly(admin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "from wakeq import *\napp = Listener()\napp.on(Queue('tasks'))(lambda item: 0)"
    Path("worker.py").write_text(source)
    admin.depth(tasks)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot be used" in refusal("ui", "worker:app", "--port", taken.getsockname()[1])
    with Running("ui", "worker:app", "--read-only") as command:
        url = command.saying("http://").split()[-1]
        assert "tasks" in fetch(url).text
        assert fetch(f"{url}queues/tasks/pause", {}).status == 403
        sockets = psutil.Process(command.process.pid).net_connections()
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        assert command.stop() == 0
    assert not [line for line in command.lines[2:] if " INFO wakeq.bus" not in line]


def test_a_missing_extra_is_named():
    source = "import sys; sys.modules['jinja2'] = None; import wakeq.dashboard"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "the extra wakeq[dashboard]" in done.stderr
