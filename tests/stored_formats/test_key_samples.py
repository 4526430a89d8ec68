"""Every release must open the keys and turns that earlier ones stored.

The samples in keys/ were written by the first code for them. Never regenerate or edit one.
"""

import asyncio
import json
from collections import defaultdict
from pathlib import Path

from listener import Delivery
from pubsub.stores.base import Write
from tests.keys.helpers import hooks, rows
from tests.support.virtual import virtual

SAMPLES = Path(__file__).parent / "keys"


@virtual
async def test_stored_keys_go_on_where_they_stopped_and_take_new_items(world):
    waits_until = 0
    for partition, stored in json.loads((SAMPLES / "rows.json").read_bytes()).items():
        await world.records.commit(partition, [Write(k, v.encode()) for k, v in stored.items()])
        waits_until = json.loads(stored.get("head:ada", "{}")).get("until", waits_until)
    await world.store.create("hooks")
    for text in json.loads((SAMPLES / "turns.json").read_bytes()):
        await world.store.put("hooks", text)
    await asyncio.sleep(waits_until - world.records.now())
    await world.publisher.publish_many(hooks, [("ada", 4), ("ключ/1", 1), ("x" * 300, 60)])
    app, runs = world.listener(), defaultdict(list)

    @app.on(hooks)
    async def handle(item, delivery: Delivery):
        runs[item[0]].append((item[1], delivery.attempt, delivery.headers.get("tenant")))

    await world.start(app)
    assert runs == {
        "ada": [(1, 2, "t1"), (2, 1, "t1"), (3, 1, "t1"), (4, 1, None)],
        "ключ/1": [(0, 1, None), (1, 1, None)],
        "x" * 300: [(n, 1, None) for n in range(61)],
    }
    assert await rows(world) == []
