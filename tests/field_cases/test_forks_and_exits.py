"""Handlers that fork or call `sys.exit`, and publishers that are forked."""

import contextlib
import os
from pathlib import Path

import pytest

from pubsub import QueueNotFound
from pubsub.stores.embedded import FolderStorage
from tests.field_cases import exiting_programs as programs
from tests.field_cases.exiting_programs import jobs, sharded
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.parametrize("env", ["embedded"], indirect=True),
]


@pytest.mark.parametrize("kind", ["def", "def with timeout", "async", "batch"])
def test_a_child_that_a_handler_forks_takes_no_item_and_ends_with_its_own_code(
    env, processes, publisher, admin, kind
):
    publisher.publish_many(jobs, range(5))
    listener = processes.start(programs.listen_and_fork, kind=kind)
    ended = listener.wait_for("ended", 5)
    assert listener.records("taken by a child") == []
    assert sorted(ended) == [[0, 0], [1, 3], [2, 0], [3, 3], [4, 0]]
    assert len(listener.stop().records("ended")) == 5
    assert admin.depth(jobs).messages == 0
    assert admin.dead_letters(jobs) == []


def test_an_exit_in_a_subtask_fails_only_its_item(env, processes, publisher):
    publisher.publish_many(jobs, [1, 2, 0])
    listener = processes.start(programs.listen_and_exit_in_a_subtask, own_loop=False)
    [(body, reason)] = listener.wait_for("dead")
    assert body == "0"
    assert "SystemExit" in reason
    publisher.publish(jobs, 3)
    assert sorted(listener.wait_for("done", 3)) == [[1, 1], [2, 1], [3, 1]]
    listener.stop()


def test_an_exit_in_a_subtask_is_named_in_the_log_on_the_users_own_loop(env, processes, publisher):
    publisher.publish(jobs, 0)
    listener = processes.start(programs.listen_and_exit_in_a_subtask, own_loop=True)

    def is_named():
        return any("SystemExit" in entry for entry in listener.records("logged"))

    wait_until(lambda: is_named() or not listener.running)
    assert is_named(), listener.log


async def test_children_of_one_publisher_choose_their_own_first_shard(env, processes):
    processes.start(programs.publish_from_children, children=8).succeed()
    store, _ = FolderStorage(Path(os.environ["WAKEQ_STORAGE"])).connect()
    counts = []
    with contextlib.suppress(QueueNotFound):  # Shards are made in order, as they are needed.
        for shard in range(sharded.shards):
            counts.append(await store.count(sharded.shard_name(shard)))
    await store.close()
    assert sum(counts) == 8
    assert max(counts) < 8
