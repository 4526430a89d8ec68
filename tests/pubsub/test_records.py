"""The client that every feature uses for its rows."""

import subprocess
import sys

import pytest

from pubsub.errors import Conflict, TableNotFound
from pubsub.records import key_part
from pubsub.settings import read_settings
from pubsub.stores import rules
from pubsub.stores.base import ABSENT, Write
from tests.pubsub.publishing import connect
from tests.support.virtual import virtual
from triggers.errors import ConfigurationError, Throttled, Unavailable


def test_records_are_on_unless_turned_off_by_name(monkeypatch, tmp_path):
    assert read_settings(storage=tmp_path).records
    assert not read_settings(storage=tmp_path, records=False).records
    monkeypatch.setenv("WAKEQ_RECORDS", "None")
    assert not read_settings(storage=tmp_path).records
    assert read_settings(storage=tmp_path, records=True).records
    for bad in "off", "false", 0:
        with pytest.raises(ConfigurationError, match="WAKEQ_RECORDS"):
            read_settings(storage=tmp_path, records=bad)


def test_any_text_gives_a_valid_key_of_its_own():
    texts = ["", " ", "a:b", "a/b", "a=2Fb", "a%2Fb", "#?\\'", "\ud800", "\0", "ключ"]
    texts += ["é" * 60, "x" * 9999, "x" * 9998, key_part("x" * 9999)]
    parts = [key_part(text) for text in texts]
    rules.check_keys(*parts)
    assert len(set(parts)) == len(texts)
    assert all(":" not in part and len(part) <= 128 for part in parts)


def test_a_plain_publish_makes_no_table_request_and_imports_no_table_sdk(proxy, queue_name):
    program = f"""if True:
        import sys
        from pubsub import Publisher, Queue
        with Publisher(storage=sys.argv[1], bus="none") as publisher:
            publisher.publish(Queue({queue_name!r}), 1, delay=60)
        assert "azure.data.tables" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, proxy.connection_string], check=True)
    assert set(proxy.counts()) == {"put", "create"}


@virtual
async def test_only_a_commit_creates_the_table_and_only_if_it_may(world):
    with pytest.raises(TableNotFound):
        await connect(world, create=False).records.commit("p", [Write("a", b"")])
    records = connect(world).records
    assert await records.scan("p") == []
    assert not world.made("table-create")
    await records.commit("p", [Write(key, b"") for key in ("a", "b1", "b2", "b3", "c")])
    pages = [[row.key for row in page] async for page in records.pages("p", "b", size=2)]
    assert pages == [["b1", "b2"], ["b3"]]


@virtual
async def test_requests_are_retried_and_counted_as_their_queues(world):
    errors = [Throttled("busy"), Unavailable("reset")]

    async def fail_twice(operation, args, call):
        if errors:
            raise errors.pop()
        return await call()

    world.tap, connection = fail_twice, connect(world)
    assert await connection.records.get("feature:jobs:more", "a") is None
    assert connection.requests == {"jobs": 3}


@pytest.mark.parametrize("winner", [b"ours", b"a rival's"])
@virtual
async def test_a_retried_commit_tells_its_own_first_try_from_a_rivals(world, winner):
    async def lose_the_first_answer(operation, args, call):
        if len(world.requests) == 1:
            await world.records.commit("p", [Write("lock", winner)])
            raise Unavailable("reset")
        return await call()

    world.tap, write = lose_the_first_answer, Write("lock", b"ours", ABSENT)
    commit = connect(world).records.commit("p", [write], proof=write)
    if winner == b"ours":
        assert await commit == [(await world.records.get("p", "lock")).version]
    else:
        with pytest.raises(Conflict):
            await commit
