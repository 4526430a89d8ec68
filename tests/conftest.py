"""Fixtures that every test may use: a clean environment, and local stand-ins for Azure."""

import contextlib
import os
import uuid

import pytest

from pubsub.stores.azure import AzureStorage
from pubsub.stores.embedded import FolderStorage, MemoryStorage
from tests.support.azurite import Azurite
from tests.support.proxy import Proxy


@pytest.fixture(autouse=True)
def _no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("WAKEQ_") and not name.startswith("WAKEQ_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def azurite():
    with Azurite() as running:
        yield running


@pytest.fixture
def proxy(azurite):
    with Proxy(azurite) as running:
        yield running


@pytest.fixture
def queue_name():
    return f"q{uuid.uuid4().hex[:16]}"


@contextlib.contextmanager
def _trusted_standin():
    from tests.support.standin import StandIn

    with StandIn() as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.env.items():
            patch.setenv(name, value)
        yield running


@pytest.fixture(scope="session")
def standin():
    """A Service Bus stand-in that tests share. To stop or break one, use `own_standin`."""
    with _trusted_standin() as running:
        yield running


@pytest.fixture
def own_standin():
    with _trusted_standin() as running:
        yield running


@pytest.fixture(params=["embedded", "azure"])
def env(request, monkeypatch, tmp_path):
    """Points the WAKEQ_* variables at each kind of storage and bus in turn."""
    if request.param == "embedded":
        monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "wakeq"))
    else:
        monkeypatch.setenv("WAKEQ_STORAGE", request.getfixturevalue("azurite").connection_string)
        monkeypatch.setenv("WAKEQ_BUS", request.getfixturevalue("standin").connection_string)
        monkeypatch.setenv("WAKEQ_TOPIC", f"t{uuid.uuid4().hex[:16]}")
    return request.param


@pytest.fixture(
    params=["memory", "folder", "azurite", *["account"] * ("WAKEQ_TEST_STORAGE" in os.environ)]
)
def any_storage(request, tmp_path):
    """Each `Storage` in turn, and the real account that WAKEQ_TEST_STORAGE names, if any."""
    if request.param == "memory":
        return MemoryStorage()
    if request.param == "folder":
        return FolderStorage(tmp_path / "wakeq")
    if request.param == "azurite":
        return AzureStorage.parse(request.getfixturevalue("azurite").connection_string)
    return AzureStorage.parse(os.environ["WAKEQ_TEST_STORAGE"])
