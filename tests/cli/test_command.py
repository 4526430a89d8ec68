"""What holds for the command as a whole."""

import subprocess
import sys
from importlib import metadata

import pytest

from tests.cli.command import refusal, wakeq

HEAVY = {"aiohttp", "asyncio", "azure", "opentelemetry", "pubsub", "pydantic", "rich", "triggers"}


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def test_help_imports_nothing_heavy(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = wakeq("--help")
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & HEAVY
    assert all(command in done.stdout for command in ("demo", "run", "agent", "dead"))


def test_version():
    assert wakeq("--version").stdout == f"wakeq {metadata.version('wakeq')}\n"


def test_a_key_given_in_the_wrong_place_is_not_repeated():
    assert "s3cret" not in refusal("peek", "jobs", "AccountName=a;AccountKey=s3cret", code=2)


def test_a_bad_queue_name_gets_the_rule(embedded):
    assert "3 to 63" in refusal("peek", "my_queue", code=2)


def test_an_error_in_the_users_module_keeps_its_traceback(embedded, folder):
    (folder / "worker.py").write_text("open('no-such-config')")
    assert 'worker.py", line 1' in wakeq("run", "worker:app", code=1).stderr


@pytest.mark.parametrize("name", ["listener", "pubsub", "triggers"])
def test_run_names_a_file_that_hides_one_of_our_packages(embedded, write_worker, folder, name):
    write_worker()
    (folder / f"{name}.py").touch()
    assert f"{name}.py hides wakeq's package {name!r}" in refusal("run", "worker:app")


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("triggers", "from pubsub import Queue"),
        ("triggers", "from listener import Listener"),
        ("pubsub", "from listener import Listener"),
    ],
)
def test_an_import_names_a_file_that_hides_one_of_our_packages(folder, name, source):
    (folder / f"{name}.py").touch()
    assert f"{name}.py hides wakeq's package" in python(source).stderr.splitlines()[-1]
