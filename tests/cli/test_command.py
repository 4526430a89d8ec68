"""What holds for the command as a whole."""

import subprocess
import sys
from importlib import metadata

import pytest
import typer

from tests.cli.command import refusal, wakeq
from wakeq.cli import _COMMANDS, _build

HEAVY = {"aiohttp", "asyncio", "azure", "opentelemetry", "pubsub", "pydantic", "rich", "triggers"}


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def test_help_imports_nothing_heavy(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = wakeq("--help")
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & HEAVY
    assert all(command in done.stdout for command in ("demo", "run", "agent", "dead"))


@pytest.mark.parametrize("name", _COMMANDS)
def test_a_command_is_listed_as_its_own_help_describes_it(name):
    command = typer.main.get_command(_build(name)).commands[name]
    assert command.help.partition("\n")[0] == _COMMANDS[name].summary
    assert getattr(command, "commands", None) or command.params


@pytest.mark.parametrize("name", ["peek", "publish"])
def test_a_command_that_loads_no_app_does_not_import_the_listener(name, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = {line.split("|")[-1].strip() for line in wakeq(name, "--help").stderr.splitlines()}
    assert "pubsub" in imported and "listener" not in imported


def test_version():
    assert wakeq("--version").stdout == f"wakeq {metadata.version('wakeq')}\n"


def test_a_key_given_in_the_wrong_place_is_not_repeated():
    assert "s3cret" not in refusal("peek", "jobs", "AccountName=a;AccountKey=s3cret", code=2)


def test_a_bad_queue_name_gets_the_rule(embedded):
    assert "3 to 63" in refusal("peek", "my_queue", code=2)


LOOKS = [["peek", "jobs"], ["notify", "jobs"], ["top", "jobs", "--once"]]


@pytest.mark.parametrize("command", LOOKS, ids=lambda command: command[0])
def test_a_mistyped_folder_or_queue_is_named_and_not_created(folder, command):
    assert "no queues in" in refusal(*command, "--storage", "./data")
    assert not (folder / "data").exists()
    assert "the new queue" in wakeq("publish", "other", "--storage", "./data", stdin="1").stdout
    assert "no queue 'jobs'" in refusal(*command, "--storage", "./data")


@pytest.mark.parametrize(
    "command", [["peek", "jobs"], ["publish", "jobs"], ["provision", "worker"]], ids=lambda c: c[0]
)
def test_storage_that_fails_from_the_start_is_soon_given_up_on(proxy, write_worker, command):
    write_worker()
    proxy.refuse(500, "InternalError", times=15)
    settings = "--storage", proxy.connection_string, "--bus", "none"
    assert "wakeq doctor" in refusal(*command, *settings)


def test_json_from_storage_loads_neither_tables_nor_unused_sdks(env, queue_name, monkeypatch):
    wakeq("publish", queue_name, stdin="1")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    printed = wakeq("peek", queue_name, "--json").stderr
    imported = {line.split("|")[-1].strip() for line in printed.splitlines()}
    assert "pubsub" in imported
    assert not imported & {"rich", "azure.servicebus", "azure.storage.blob"}


def test_publishing_with_no_terminal_loads_no_progress_bar(embedded, queue_name, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    printed = wakeq("publish", queue_name, stdin="1").stderr
    imported = {line.split("|")[-1].strip() for line in printed.splitlines()}
    assert "pubsub" in imported and "rich" not in imported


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
        ("triggers", "from wakeq import Queue"),
        ("listener", "from wakeq import Listener"),
        ("pubsub", "from wakeq import Listener"),
    ],
)
def test_an_import_names_a_file_that_hides_one_of_our_packages(folder, name, source):
    (folder / f"{name}.py").touch()
    assert f"{name}.py hides wakeq's package" in python(source).stderr.splitlines()[-1]
