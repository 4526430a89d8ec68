"""Fixtures for tests whose listeners are processes. The test's own process publishes."""

import functools
import os
import uuid

import pytest

from pubsub import Admin, Publisher, Queue
from tests.end_to_end import programs
from tests.support.processes import Processes

FULL_SIZE = "WAKEQ_TEST_FULL_SIZE" in os.environ
"""Run with the sizes and times that are too much for every day."""


@pytest.fixture
def azure(monkeypatch, proxy, own_standin):
    """Points the WAKEQ_* variables at storage and a bus that the test may break."""
    monkeypatch.setenv("WAKEQ_STORAGE", proxy.connection_string)
    monkeypatch.setenv("WAKEQ_BUS", own_standin.connection_string)
    monkeypatch.setenv("WAKEQ_TOPIC", f"t{uuid.uuid4().hex[:16]}")


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def queue(queue_name):
    return Queue(queue_name)


@pytest.fixture
def listen(processes, queue_name):
    """Its first cover is shorter than a publisher's: let it sleep before you publish a stream."""
    return functools.partial(processes.start, programs.listen, queue=queue_name, cover=0.1)


@pytest.fixture
def publisher():
    """List it after the fixture that sets the variables."""
    with Publisher() as opened:
        yield opened


@pytest.fixture
def admin():
    with Admin() as opened:
        yield opened


@pytest.fixture
def gate(tmp_path):
    """The handler of `{"until": str(gate)}` blocks until `gate.touch()`."""
    return tmp_path / "gate"
