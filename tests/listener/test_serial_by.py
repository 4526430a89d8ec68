"""Ordered handling for each key."""

import asyncio
import gc
import random
import threading
import time
from collections import defaultdict

import pytest

from listener import Retry
from pubsub import Queue
from tests.support.virtual import now, virtual
from tests.support.waiting import until

moves = Queue("moves", tuple[int, int])


def key(move):
    return move[0]


@pytest.mark.parametrize("kind", ["def", "async"])
@virtual
async def test_items_of_one_key_run_one_at_a_time_in_order(world, kind):
    app, chance = world.listener(), random.Random(1)
    inside, seen, overlaps = set(), defaultdict(list), []

    def enter(move):
        overlaps.append((move[0] in inside, len(inside)))
        inside.add(move[0])
        seen[move[0]].append(move[1])

    def blocking(move):
        enter(move)
        time.sleep(0.0001 if move[1] % 7 == 0 else 0)
        inside.discard(move[0])

    async def awaiting(move):
        enter(move)
        await asyncio.sleep(chance.random() / 100)
        inside.discard(move[0])

    app.on(moves, serial_by=key, concurrency=8)(blocking if kind == "def" else awaiting)
    await world.start(app)
    await world.publisher.publish_many(moves, [(chance.randrange(40), n) for n in range(4000)])
    await world.asleep(app)
    assert len(overlaps) == 4000
    assert not any(same_key for same_key, _ in overlaps)
    assert 1 <= max(others for _, others in overlaps) < 8
    assert all(numbers == sorted(numbers) for numbers in seen.values())


@virtual
async def test_a_hot_slow_key_takes_one_slot_and_its_leases_are_kept(world):
    apps, done = [world.listener(), world.listener()], []

    async def handle(move):
        await asyncio.sleep(5 if move[0] == 0 else 0.01)
        done.append((move, now()))

    for app in apps:
        app.on(moves, serial_by=key, concurrency=2, lease=3)(handle)
    await world.start(apps[0])
    began = now()
    await world.publisher.publish_many(moves, [(0, n) for n in range(50)], pack=False)
    await world.publisher.publish_many(moves, [(n, 0) for n in range(1, 101)])
    await asyncio.sleep(3)
    world.serve(apps[1])
    await world.asleep(*apps)
    assert max(at for move, at in done if move[0]) - began < 3
    assert [move for move, _ in done if not move[0]] == [(0, n) for n in range(50)]


@virtual
async def test_a_failure_lets_the_keys_later_items_go_on(world):
    app, seen = world.listener(), []

    @app.on(moves, serial_by=key)
    async def handle(move):
        seen.append(move[1])
        if seen == [0]:
            raise Retry

    await world.start(app)
    await world.publisher.publish_many(moves, [(1, n) for n in range(3)])
    await world.asleep(app)
    assert seen == [0, 1, 2, 0]


@pytest.mark.parametrize("bad_key", [lambda move: 1 / move[0], lambda move: move[0] or []])
@virtual
async def test_a_key_that_cannot_be_had_fails_only_its_item(world, bad_key):
    app, seen = world.listener(), []
    app.on(moves, serial_by=bad_key, max_attempts=1)(seen.append)
    await world.start(app)
    await world.publisher.publish_many(moves, [(0, 0), (1, 1)])
    await world.asleep(app)
    assert seen == [(1, 1)]
    assert [letter.body for letter in await world.admin.dead_letters(moves)] == [b"[0,0]"]


@virtual
async def test_a_large_item_keeps_its_place(world):
    texts = Queue("texts", str)
    for text in ("a", "b" * 2_000_000, "c", "d"):
        await world.publisher.publish(texts, text)
    app, seen = world.listener(), []

    @app.on(texts, serial_by=lambda text: 0)
    async def handle(text):
        seen.append(text[0])

    await world.start(app)
    assert seen == list("abcd")


@virtual
async def test_a_key_stays_taken_while_a_timed_out_thread_still_runs(world):
    app, release, seen = world.listener(), threading.Event(), []

    @app.on(moves, serial_by=key, timeout=0.3, max_attempts=1)
    def handle(move):
        if move == (1, 0):
            release.wait(60)
        seen.append(move)

    await world.start(app)
    await world.publisher.publish_many(moves, [(1, 0), (1, 1)])
    await until(lambda: world.admin.dead_letters(moves))
    assert seen == []
    release.set()
    await world.asleep(app)
    assert seen == [(1, 0), (1, 1)]


@virtual
async def test_an_idle_key_costs_no_memory(world):
    class Key(int):
        pass

    def alive(kind):
        gc.collect()
        return sum(isinstance(thing, kind) for thing in gc.get_objects())

    app = world.listener()
    app.on(moves, serial_by=lambda move: Key(move[0]))(lambda move: None)
    await world.start(app)
    await world.publisher.publish_many(moves, [(n % 500, n) for n in range(2000)])
    await world.asleep(app)
    assert alive(Key) == 0


@virtual
async def test_stopping_releases_the_items_that_wait_for_their_key(world):
    app, seen = world.listener(), []

    @app.on(moves, serial_by=key)
    async def handle(move):
        await asyncio.sleep(10)
        seen.append(move)

    serving = world.serve(app)
    await world.publisher.publish_many(moves, [(1, n) for n in range(5)])
    await asyncio.sleep(1)
    app.stop()
    await asyncio.sleep(0.1)
    assert [item.body for item in await world.admin.peek(moves)] == [
        b"[1,%d]" % n for n in range(1, 5)
    ]
    await serving
    assert seen == [(1, 0)]
