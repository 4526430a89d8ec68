"""Sets Django up, with PostgreSQL as the default database and SQLite as another."""

import json
from urllib.parse import urlsplit

import django
import pytest
from django import db
from django.core.management import call_command
from django.test import override_settings

from tests.support.postgres import Postgres
from tests.support.processes import Processes


@pytest.fixture(scope="session", autouse=True)
def _django(tmp_path_factory):
    with Postgres() as server, pytest.MonkeyPatch.context() as patch:
        url = urlsplit(server.new_database())
        databases = {
            "default": {
                "ENGINE": "django.db.backends.postgresql",
                "NAME": url.path[1:],
                "USER": url.username,
                "PASSWORD": url.password,
                "HOST": url.hostname,
                "PORT": url.port,
                "CONN_MAX_AGE": 600,
            },
            "other": {
                "ENGINE": "django.db.backends.sqlite3",
                "NAME": str(tmp_path_factory.mktemp("django") / "other.db"),
            },
        }
        patch.setenv("TEST_DATABASES", json.dumps(databases))
        patch.setenv("DJANGO_SETTINGS_MODULE", "tests.django_backend.settings")
        django.setup()
        for alias in databases:
            call_command("migrate", database=alias, verbosity=0)
        yield
        db.connections.close_all()


@pytest.fixture(autouse=True)
def _fresh_project(_django, _no_ambient_settings, monkeypatch, tmp_path):
    from wakeq.django.models import OutboxRow

    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "wakeq"))
    with override_settings(WAKEQ={}):
        yield
    for alias in db.connections:
        OutboxRow.objects.using(alias).all().delete()


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started
