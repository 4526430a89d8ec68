"""Fixtures for the outbox's tests: each database in turn."""

import os

import pytest
import sqlalchemy as sa

from tests.support import postgres as support


@pytest.fixture(scope="session")
def postgres():
    if not (support.can_install() or os.environ.get("CI")):
        pytest.skip("needs PostgreSQL, or micromamba to install it")
    with support.Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def engine(url):
    made = sa.create_engine(url)
    yield made
    made.dispose()
