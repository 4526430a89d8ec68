"""Every release must carry on with the jobs that earlier ones stored.

The samples in jobs/ were written by the first code for them. Never regenerate or edit one.
"""

import asyncio
import functools
import json
from pathlib import Path

import pytest

from pubsub import JobStatus, Queue, wire
from pubsub.errors import Unreadable
from pubsub.jobs.store import JobEnded
from pubsub.stores.base import Message, Write
from tests.support.virtual import virtual
from triggers.events import decode_envelope, event_in

SAMPLES = Path(__file__).parent / "jobs"
MESSAGES = json.loads((SAMPLES / "messages.json").read_bytes())
rows, ended = Queue("rows", int, result=str), Queue("ended", JobStatus)


@virtual
async def test_stored_jobs_go_on_to_their_ends(world):
    for partition, stored in json.loads((SAMPLES / "rows.json").read_bytes()).items():
        writes = [Write(key, data.encode()) for key, data in stored.items()]
        await world.records.commit(partition, writes)
    for queue, texts in MESSAGES.items():
        await world.store.create(queue)
        for text in texts:
            await world.store.put(queue, text)
    job = functools.partial(world.publisher.job, rows)
    assert await job("done/1").result() == "row 1"
    assert await job("load").status() == JobStatus("load", "running", 6, 3, 1, "Reject: bad row")

    app, ran = world.listener(), []
    app.on(rows)(ran.append)
    await world.admin.redrive(rows)
    await world.start(app)
    await asyncio.sleep(7200)
    assert sorted(ran) == [2, 3, 5, 7, 9]
    ids = "load", "waiting", "cancelled", "abandoned"
    states = [(await job(id).status()).state for id in ids]
    assert states == ["done", "done", "cancelled", "failed"]
    [then] = await world.admin.peek(ended)
    assert (then.id, then.headers) == ("rows/load", {"tenant": "acme"})


def test_the_event_for_a_jobs_end_is_read():
    event = event_in(decode_envelope((SAMPLES / "ended-event.json").read_bytes()), JobEnded)
    assert (event.queue_name, event.id) == ("rows", "done/1")


@pytest.mark.parametrize("positions", ["[]", "[[0,2]]", "[[-1,1]]", "[[0,1],[0,0]]", "null"])
def test_positions_that_do_not_match_the_items_make_a_message_unreadable(positions):
    text = MESSAGES["rows"][0].replace("[[0,1]]", positions)
    with pytest.raises(Unreadable, match="positions"):
        wire.decode(Message("m", text, "", 1, 0))
