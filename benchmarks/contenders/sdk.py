"""What a careful user would write by hand on the aio SDK, with the SDK's own defaults."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

from azure.core.exceptions import ResourceExistsError
from azure.storage.queue.aio import QueueClient

from benchmarks.contenders import Sender, from_tasks
from benchmarks.items import Item, items

PUTS_AT_ONCE = 32
READERS = 2  # One reads while the other deletes.
POLL_INTERVAL = 1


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


@contextlib.asynccontextmanager
async def publisher(case):
    async with _queue(case) as queue:
        yield Sender(
            case, from_tasks(PUTS_AT_ONCE, lambda item: queue.send_message(item.model_dump_json()))
        )


@contextlib.asynccontextmanager
async def worker(case, *, tuned=True):
    handle, gate = case.ledger.handler(), asyncio.Event()

    async def process(message):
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
