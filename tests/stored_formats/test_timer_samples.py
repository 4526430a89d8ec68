"""Every release must open the timers, schedules and pauses that earlier ones stored.

The samples in timers/ were written by the first code for them. Never regenerate or edit one.
"""

import asyncio
import json
import math
from pathlib import Path

import pytest

from pubsub import Queue
from pubsub.stores.base import Write
from pubsub.timers import Schedule
from tests.pubsub.publishing import connect, take_packs
from tests.stored_formats.items import BINARY, MANY, ONE, charges
from tests.support.virtual import virtual
from triggers import CloudQueueWorkDetectedTriggerEvent
from triggers.events import decode_envelope, event_in

SAMPLES = Path(__file__).parent / "timers"


async def load_rows(world):
    for partition, rows in json.loads((SAMPLES / "rows.json").read_bytes()).items():
        writes = [Write(key, data.encode()) for key, data in rows.items()]
        await world.records.commit(partition, writes)


@virtual
async def test_short_long_claimed_and_empty_timers_fire_once_their_queue_is_resumed(world):
    await load_rows(world)
    depth = await world.admin.depth(charges)
    assert (depth.paused, depth.timers, depth.scheduled) == (True, 4, len(MANY) + 3)
    *items, large = (await world.admin.scheduled(charges, 1000)).items
    assert [charges.codec.decode(item.body) for item in items] == [BINARY, ONE, *MANY]
    assert large.blob.startswith("charges/")
    await world.admin.resume(charges)
    await asyncio.sleep(2 * 86400)
    assert (await connect(world).timers(charges).fire(30)).timer_in == math.inf
    fired = [id for pack in await take_packs(world, charges) for id in pack.ids]
    assert sorted(fired) == sorted(item.id for item in [*items, large])


@virtual
async def test_a_schedule_is_listed_and_ticks(world):
    await load_rows(world)
    connection, nightly = connect(world), Queue("nightly")
    assert (await world.admin.scheduled(nightly)).schedule == "0 0 * * * UTC"
    await asyncio.sleep(86400)
    await connection.timers(nightly).fire(30, Schedule("0 0 * * * UTC", lambda time: time + 86400))
    [tick] = await take_packs(world, nightly)
    assert (tick.ids, tick.bodies) == (
        ["nightly@2027-01-16T00:00:00Z"],
        [b'"2027-01-16T00:00:00Z"'],
    )


@pytest.mark.parametrize(
    ("name", "fields"),
    [("timer-trigger.json", (86400, False)), ("state-trigger.json", (None, True))],
)
def test_a_trigger_says_what_changed_in_the_records(name, fields):
    envelope = decode_envelope((SAMPLES / name).read_bytes())
    trigger = event_in(envelope, CloudQueueWorkDetectedTriggerEvent)
    assert (trigger.timer_in, trigger.state_changed) == fields


@virtual
async def test_the_timer_that_the_docs_show_is_read_as_they_say(world):
    page = (Path(__file__).parents[2] / "docs/wire-format.md").read_text()
    lines = page[page.index("PartitionKey  ") :].splitlines()[:4]
    partition, key, *text = [line[len("PartitionKey  ") :] for line in lines]
    await world.records.commit(partition, [Write(key, "\n".join(text).encode())])
    [item] = (await world.admin.scheduled(charges)).items
    assert (item.id, item.due_at.timestamp()) == ("a1", 1_750_086_400)
