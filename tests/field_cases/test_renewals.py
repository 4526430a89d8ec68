"""Renewing leases: answers that are lost, and what the renewals cost."""

import asyncio
import random

import pytest

from listener import Delivery
from pubsub import Queue
from tests.support.virtual import now, virtual
from triggers import Unavailable

jobs = Queue("jobs", int)


@pytest.mark.parametrize("pack", [False, True])
@virtual
async def test_a_renewal_whose_answer_was_lost_repeats_no_run_and_counts_no_crash(world, pack):
    app, rng, runs, done, lost = world.listener(), random.Random(1), [], [], []

    async def lose_some_answers(operation, args, call):
        answer = await call()
        if operation == "update" and rng.random() < 0.01:
            lost.append(args)
            raise Unavailable("the connection was reset")
        return answer

    @app.on(jobs)
    async def handle(item, delivery: Delivery):
        runs.append((item, delivery.attempt))
        await asyncio.sleep(600)
        done.append(item)

    await world.publisher.publish_many(jobs, range(100), pack=pack)
    world.tap = lose_some_answers
    world.serve(app)
    await asyncio.sleep(2700)  # Four rounds of 600 s, and a few leases.
    assert lost
    assert sorted(runs) == [(item, 1) for item in range(100)]
    assert len(done) == 100
    assert await world.store.count("jobs") == 0
    assert await world.admin.dead_letters(jobs) == []


@virtual
async def test_a_long_line_on_one_key_costs_under_ten_requests_an_item(world):
    app, done, items = world.listener(), [], 3000

    @app.on(jobs, serial_by=lambda item: "one key")
    async def handle(item):
        await asyncio.sleep(1)
        done.append(item)

    await world.publisher.publish_many(jobs, range(items), pack=False)
    world.requests.clear()
    world.serve(app)
    deadline = now() + items * 1.2
    while len(done) < items:
        await asyncio.sleep(10)
        assert len(world.requests) < 10 * items
        assert now() < deadline
    assert sorted(done) == list(range(items))
