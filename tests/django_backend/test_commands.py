"""The worker and the other commands, as processes of their own."""

import json
import os
import re
import signal
import subprocess
import sys

from django.tasks import TaskResultStatus as Status

from tests.examples.running import ROOT, run, started
from tests.support.waiting import wait_until


def manage(*arguments):
    return run("django", *arguments, cwd=ROOT)


def test_the_worker_runs_only_the_queues_that_it_is_given():
    from tests.django_backend.shop.tasks import echo

    other, chosen = echo.enqueue(), echo.using(queue_name="E_mail").enqueue()
    done = manage("wakeq_worker", "--until-empty", "--queue", "E_mail", "--processes", 1)
    assert done.returncode == 0, done.stderr
    statuses = [echo.get_result(result.id).status for result in (other, chosen)]
    assert statuses == [Status.READY, Status.SUCCESSFUL]
    refused = manage("wakeq_worker", "--queue", "typo")
    assert refused.stderr.startswith("CommandError: No wakeq backend has the queue 'typo'")


def test_commands_do_without_records_if_the_project_does(tmp_path):
    (tmp_path / "plain.py").write_text(
        "INSTALLED_APPS = ['wakeq.django']\nWAKEQ = {'records': False}\n"
    )
    env = os.environ | {"DJANGO_SETTINGS_MODULE": "plain", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "django", "wakeq", "doctor", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True)
    details = {each["check"]: each["detail"] for each in json.loads(done.stdout)["checks"]}
    assert details["records"].startswith("turned off")


def test_a_task_whose_worker_was_killed_runs_again(tmp_path):
    from tests.django_backend.shop.tasks import dies_once

    result = dies_once.using(backend="patient").enqueue()
    assert manage("wakeq_worker").returncode == -signal.SIGKILL
    with started("wakeq", "agent", "wakeq.django.worker:app", cwd=tmp_path):
        wait_until(lambda: result.refresh() or result.is_finished, 60)
    assert (result.return_value, len(set(result.worker_ids))) == (2, 2)


def test_the_guide_makes_a_project_that_works(tmp_path):
    """Its blocks name their files, since they run only together."""
    guide = (ROOT / "docs/django.md").read_text()
    files = {"settings.py": "SECRET_KEY = 'x'\n", "shop/__init__.py": ""}
    for name, code in re.findall(r"(?ms)^```python (\S+)\n(.*?)^```", guide):
        files[name] = files.get(name, "") + code
    (tmp_path / "shop").mkdir()
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    env = os.environ | {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": str(ROOT)}
    del env["WAKEQ_STORAGE"]

    def succeed(*arguments):
        command = [sys.executable, "-m", "django", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    succeed("migrate")
    assert "READY" in succeed("shell", "-c", "from shop import views; views.buy(); views.ask()")
    printed = succeed("wakeq_worker", "--until-empty")
    assert "receipt for order 17" in printed and "shipping order 17" in printed
    assert "django-default" in succeed(
        "wakeq", "top", "wakeq.django.worker:app", "--once", "--json"
    )
    assert json.loads(succeed("wakeq", "dead", "list", "django-default", "--json")) == []
    succeed("test", "shop.tests")
