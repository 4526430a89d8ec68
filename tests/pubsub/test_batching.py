"""Callers that wait together share a batch, and none depends on another."""

import asyncio

import pytest

from pubsub.batching import Batcher
from tests.support.virtual import virtual


def slow_batcher(**options):
    finished = []

    async def run(members):
        await asyncio.sleep(1)
        if "bad" in members:
            raise OSError("refused")
        finished.append(members)

    return Batcher(run, **options), finished


@virtual
async def test_batches_run_in_order_and_keep_within_their_size():
    batcher, finished = slow_batcher(most=4)
    await asyncio.gather(*[batcher.join(size, size=size) for size in (1, 3, 2, 9, 1)])
    assert finished == [[1, 3], [2], [9], [1]]


@virtual
async def test_a_failure_reaches_every_caller_of_its_batch_and_no_other():
    batcher, finished = slow_batcher(most=2)
    calls = [batcher.join(member) for member in ("a", "bad", "c")]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(result) for result in results] == [OSError, OSError, type(None)]
    assert finished == [["c"]]


@virtual
async def test_a_cancelled_caller_does_not_fail_the_others():
    batcher, finished = slow_batcher()
    first, second = (asyncio.create_task(batcher.join(member)) for member in "ab")
    await asyncio.sleep(0.5)
    first.cancel()
    await second
    assert finished == [["a", "b"]]


@pytest.mark.parametrize("after", [0, 0.5])
@virtual
async def test_a_batch_ends_with_its_last_caller(after):
    batcher, finished = slow_batcher()
    caller = asyncio.create_task(batcher.join("a"))
    await asyncio.sleep(after)
    caller.cancel()
    await asyncio.wait([caller])
    await batcher.join("b")
    assert finished == [["b"]]
