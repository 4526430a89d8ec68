"""What a careful user would write by hand on the aio SDK, with the SDK's own defaults."""

import asyncio
import base64
import contextlib
import functools
import itertools
import time
import zlib
from types import SimpleNamespace

from azure.core.exceptions import ResourceExistsError
from azure.storage.queue.aio import QueueClient
from pydantic import TypeAdapter

from benchmarks.contenders import Sender, from_tasks
from benchmarks.items import Item, items

PUTS_AT_ONCE = 32
READERS = 2  # One reads while the other deletes.
POLL_INTERVAL = 1
ITEMS_IN_A_PACK = 480
"""As many as are sure to fit in 64 KiB, compressed and in base64."""
_PACK = TypeAdapter(list[Item])


@contextlib.asynccontextmanager
async def _queue(case):
    async with QueueClient.from_connection_string(
        case.env["WAKEQ_STORAGE"], case.name, api_version="2024-08-04"
    ) as queue:
        with contextlib.suppress(ResourceExistsError):
            await queue.create_queue()
        yield queue


async def _read(queue):
    """One request, for up to 32 messages."""
    async for page in queue.receive_messages(messages_per_page=32, visibility_timeout=30).by_page():
        return [message async for message in page]
    return []


def _packs(stream):
    while pack := list(itertools.islice(stream, ITEMS_IN_A_PACK)):
        yield base64.b64encode(zlib.compress(_PACK.dump_json(pack), 1)).decode()


@contextlib.asynccontextmanager
async def publisher(case, *, pack=False):
    async with _queue(case) as queue:
        send_all = from_tasks(PUTS_AT_ONCE, queue.send_message)
        texts = _packs if pack else functools.partial(map, Item.model_dump_json)
        yield Sender(case, lambda stream: send_all(texts(stream)))


@contextlib.asynccontextmanager
async def worker(case, *, tuned=True, pack=False):
    handle, gate = case.ledger.handler(), asyncio.Event()

    async def process(message):
        if pack:
            for item in _PACK.validate_json(zlib.decompress(base64.b64decode(message.content))):
                handle(item)
        else:
            handle(Item.model_validate_json(message.content))
        await queue.delete_message(message)

    async def poll():
        await gate.wait()
        while True:
            if messages := await _read(queue):
                await asyncio.gather(*map(process, messages))
            else:
                await asyncio.sleep(POLL_INTERVAL)

    async with _queue(case) as queue, asyncio.TaskGroup() as tasks:
        for _ in range(READERS if tuned else 1):
            tasks.create_task(poll())
        yield SimpleNamespace(go=gate.set)


@contextlib.asynccontextmanager
async def bare(case):
    """The least that moving one item can take: a put, then a get."""
    text = next(items(range(1))).model_dump_json()

    async def put_and_get():
        began = time.monotonic()
        await queue.send_message(text)
        [message] = await _read(queue)
        seconds = time.monotonic() - began
        await queue.delete_message(message)
        return seconds

    async with _queue(case) as queue:
        yield SimpleNamespace(put_and_get=put_and_get)
