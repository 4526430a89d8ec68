import re
import signal

import psutil
import pytest

from tests.cli.command import Running, wakeq
from tests.dashboard.rig import fetch, link
from tests.support.waiting import wait_until


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


def left_running(printed):
    pids = re.search(r"processes (\d+) and (\d+)", printed).groups()
    return [pid for pid in map(int, pids) if psutil.pid_exists(pid)]


def test_the_demo_sleeps_wakes_drains_and_sleeps_whatever_the_settings(scratch, monkeypatch):
    for name in "STORAGE", "BUS", "TOPIC":
        monkeypatch.setenv(f"WAKEQ_{name}", "not valid!")
    done = wakeq("demo")
    story = "polls for 10 s.*asleep +0 storage requests.*publish to handler in.*Drained.*asleep"
    assert re.search(story, done.stdout, re.DOTALL)
    assert "1,501 items handled, 0 storage requests while asleep" in done.stdout
    assert "\x1b" not in done.stdout and done.stderr == ""
    assert not left_running(done.stdout) and not list(scratch.iterdir())


def test_an_interrupted_demo_leaves_nothing_behind(scratch):
    with Running("demo") as demo:
        demo.saying("polls for")
        demo.process.send_signal(signal.SIGTERM)
        assert demo.wait() == 130
    assert not left_running(demo.lines[0]) and not list(scratch.iterdir())


def test_the_dashboards_demo_has_live_work_and_leaves_nothing_behind(scratch, monkeypatch):
    monkeypatch.setenv("WAKEQ_RECORDS", "not valid!")
    with Running("demo", "--ui") as demo:
        url = demo.saying("http://").split()[-1]
        wait_until(lambda: "Running" in fetch(f"{url}queues/reports/jobs?id=report-1").text)
        dead_letters = link(f"{url}dead", r"billing-\w+/dead")
        wait_until(lambda: "vat_rate" in fetch(dead_letters).text)
        assert demo.stop() == 0
    assert not [line for line in demo.lines if "Traceback" in line or "ERROR" in line]
    shop = int(re.search(r"process (\d+)", demo.lines[0])[1])
    assert not psutil.pid_exists(shop) and not list(scratch.iterdir())
