import os
from unittest import mock

import pytest
import typer

from tests.cli.command import Running, refusal, wakeq, wakeq_json
from triggers import ConfigurationError
from wakeq.cli import _COMMANDS, _build
from wakeq.cli.env_file import load_env_file

KEY = "Endpoint=sb://x/;SharedAccessKey=a$b#c+/$d=="


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / ".env").write_bytes(content.encode() if isinstance(content, str) else content)
        with mock.patch.dict(os.environ, {"INHERITED": "x"}, clear=True):
            load_env_file(tmp_path / ".env")
            return {name: value for name, value in os.environ.items() if name != "INHERITED"}

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", ["A={}", "export A={}", 'A="{}"', " A = '{}' # why", "A={}  "])
def test_a_file_is_read_however_it_was_saved(load, encoding, newline, line):
    text = newline.join(["B=", "# café", "", line.format(KEY)])
    assert load(text.encode(encoding)) == {"A": KEY, "B": ""}


def test_variables_are_expanded_except_in_single_quotes(load):
    found = load("A=${INHERITED}1\nB=\"${A}${UNSET:-2}\"\nC='${A}'\nD=C:\\new\\queues")
    assert found == {"A": "x1", "B": "x12", "C": "${A}", "D": "C:\\new\\queues"}


@pytest.mark.parametrize(
    "line",
    [
        b"s3cret",
        b"A: s3cret",
        b"set A=s3cret",
        b'$env:A="s3cret"',
        b'A="s3cret',
        b"A=${s3cret}",
        b"A=s3cret\xe9",
        b"A=s3cret\0",
        b'WAKEQ_STORAGE="C:\\new\\s3cret"',
    ],
)
def test_a_bad_line_is_named_without_its_secret(load, line):
    with pytest.raises(ConfigurationError, match="Line 4 of the env file") as raised:
        load(b"GOOD=1\r\n\r\n\r\n" + line + b"\r\nLATER=1\r\n")
    assert "s3cret" not in str(raised.value).rpartition(".env")[2]


@pytest.mark.parametrize(("lines", "message"), [(0, "is empty"), (300_000, "bytes long")])
def test_a_file_that_is_empty_or_far_too_long_is_refused(load, lines, message):
    with pytest.raises(ConfigurationError, match=message):
        load("A=1\n" * lines)


def test_it_is_loaded_before_libraries_that_read_variables_as_they_are_imported(
    folder, monkeypatch
):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    printed = wakeq("doctor", "--env-file=missing.env", code=1).stderr
    imported = {line.split("|")[-1].strip().split(".")[0] for line in printed.splitlines()}
    assert "dotenv" in imported and not imported & {"aiohttp", "azure", "opentelemetry"}


@pytest.mark.parametrize("name", _COMMANDS)
def test_every_command_takes_it(name):
    command = typer.main.get_command(_build(name)).commands[name]
    for each in getattr(command, "commands", {name: command}).values():
        assert any("--env-file" in option.opts for option in each.params)


def test_a_missing_file_stops_the_command(embedded, folder):
    message = refusal("publish", "jobs", "--env-file", "prod.env", stdin="1")
    assert "Cannot read the env file prod.env" in message
    assert not os.path.exists(os.environ["WAKEQ_STORAGE"])


def test_a_flag_beats_a_later_file_which_beats_an_earlier_one_and_the_shell(embedded, folder):
    for name in "ab":
        (folder / f"{name}.env").write_text(f"WAKEQ_STORAGE=./{name}\n")
    files = "--env-file", "a.env", "--env-file", "b.env"
    wakeq("publish", "jobs", *files, stdin="1")
    wakeq("publish", "jobs", "--storage", "./flag", *files, stdin="2")
    for storage, item in ("./b", 1), ("./flag", 2):
        assert [e["item"] for e in wakeq_json("peek", "jobs", "--storage", storage)] == [item]


@pytest.mark.parametrize("command", [["run", "--processes", 1], ["agent"]], ids=lambda c: c[0])
def test_the_app_and_child_processes_get_it(write_worker, folder, queue_name, command):
    write_worker()
    with open("worker.py", "a") as worker:
        worker.write("import os\nprint('greeting', os.environ['GREETING'], flush=True)\n")
    (folder / ".env").write_text("WAKEQ_STORAGE=./data\nGREETING=hello\n")
    wakeq("publish", queue_name, "--env-file", ".env", stdin='"one"')
    with Running(*command, "worker:app", "--env-file", ".env") as running:
        assert running.saying("greeting hello", times=2) and running.saying("handled one")
