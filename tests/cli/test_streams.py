"""Standard streams that are closed, full or no longer read."""

import os
import subprocess

import pytest

from tests.cli.command import WAKEQ, wakeq, wakeq_json


def redirected(redirection, *arguments, **options):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *WAKEQ, *arguments]
    options.setdefault("stdout", subprocess.DEVNULL)
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=60, **options)


@pytest.fixture
def jobs(embedded, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    wakeq("publish", "jobs", stdin="1")


@pytest.fixture
def broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize(
    ("redirection", "command", "message"),
    [
        ("<&-", ["publish", "jobs"], "Standard input is closed"),
        ("<&-", ["purge", "jobs"], "pass --yes"),
        ("> /dev/full", ["peek", "jobs", "--json"], "No space left"),
    ],
)
def test_a_stream_that_is_needed_gets_one_line(jobs, redirection, command, message):
    done = redirected(redirection, *command)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


def test_work_is_done_and_counts_as_done_though_nobody_reads_of_it(jobs, broken_pipe):
    for done in (
        redirected(">&- 2>&-", "publish", "jobs", input="2"),
        redirected("", "publish", "jobs", input="3", stdout=broken_pipe),
        redirected("<&- >&-", "peek", "jobs"),
    ):
        assert (done.returncode, done.stderr) == (0, "")
    assert [each["item"] for each in wakeq_json("peek", "jobs")] == [1, 2, 3]


@pytest.mark.parametrize(
    "command",
    [
        ["--help"],
        ["peek", "jobs"],
        ["top", "jobs"],
        ["top", "jobs", "--json"],
        ["doctor"],
        ["demo"],
    ],
    ids=" ".join,
)
def test_a_broken_pipe_ends_a_command_quietly(jobs, broken_pipe, command):
    done = redirected("", *command, stdout=broken_pipe)
    assert (done.returncode, done.stderr) == (1, "")
