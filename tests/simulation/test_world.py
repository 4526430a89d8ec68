"""The world gives records the same faults as queues, and counts their requests."""

import asyncio

from listener import Listener
from pubsub import Queue
from pubsub.stores.base import ABSENT, Write
from tests.simulation.family import Family
from tests.simulation.faults import Fault
from tests.simulation.world import World
from triggers._runtime.clock import wall_time
from triggers.errors import Unavailable


class _NothingOwed(Family):
    def unfinished(self):
        return []

    def timeout(self):
        return 60


def _run(set_up):
    def make_family(world, rng):
        set_up(world)
        return _NothingOwed(world, rng)

    return World("test", 0).run(make_family)


def _records(storage, bus):
    return storage.connect_records()


def test_a_commit_whose_answer_is_lost_has_taken_effect():
    seen = []

    async def commit(process, records):
        try:
            await records.commit("part", [Write("key", b"data", ABSENT)])
        except Unavailable:
            seen.append((await records.get("part", "key")).data)
            seen.extend(row.key for row in await records.scan("part", limit=5))

    def set_up(world):
        world.add_fault(Fault(0, "unanswered", None, 5, only="records commit"))
        world.add_client("P1", commit, at=1, make=_records)

    assert not _run(set_up).violation
    assert seen == [b"data", "key"]


def test_records_tell_the_time_of_storage_once_they_have_answered():
    seen = []

    async def read_clocks(process, records):
        seen.append(records.now())
        await records.get("part", "key")
        seen.extend([round(wall_time() - records.now()), round(process.skew)])

    _run(lambda world: world.add_client("P1", read_clocks, at=0, make=_records))
    before, difference, skew = seen
    assert before is None
    assert difference == skew != 0


def test_a_sleeping_listener_that_reads_records_is_not_idle():
    def make_listener(process, **settings):
        app, tasks = Listener(**settings), []

        async def read_later():
            await asyncio.sleep(60)
            await settings["storage"].connect_records().get("timers", "first")

        @app.on(Queue("jobs", int))
        async def handle(item: int):
            """No item comes."""

        @app.on_startup
        async def start():
            tasks.append(asyncio.create_task(read_later()))

        return app

    result = _run(lambda world: world.add_listener("L1", make_listener))
    assert result.violation == "not idle: L1 asks to records get timers while asleep"
