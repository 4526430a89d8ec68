"""What sets each kind of fiber apart."""

import asyncio
import contextvars
import gc
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from listener.fibers import (
    BeforeAfterExecutor,
    FailSafeExecutor,
    FiberClosed,
    LoopFiber,
    PoolFiber,
    StubFiber,
    ThreadFiber,
    ThreadPool,
)


def python(*args, cwd=None):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    for variable in ("WAKEQ_BUS", "WAKEQ_TOPIC"):
        environment.pop(variable, None)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", *args]
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_busy_or_paused_fiber_starves_no_other_on_a_pool_of_one():
    pool, served = ThreadPool(1), threading.Event()

    def spin():
        if not served.is_set():
            busy.enqueue(spin)

    with PoolFiber(pool) as busy, PoolFiber(pool) as paused, PoolFiber(pool) as other:
        paused.enqueue(paused.pause)
        paused.enqueue(int)
        busy.enqueue(spin)
        other.enqueue(served.set)
        assert served.wait(30)


def test_pool_fibers_run_side_by_side():
    meeting, places = threading.Barrier(3, timeout=30), []
    fibers = [PoolFiber() for _ in range(3)]
    for fiber in fibers:
        fiber.enqueue(lambda: places.append(meeting.wait()))
    assert all(fiber.close() for fiber in fibers)
    assert sorted(places) == [0, 1, 2]


def test_closing_gives_up_at_its_timeout():
    fiber, gate = PoolFiber(), threading.Event()
    fiber.enqueue(gate.wait)
    assert not fiber.close(0.001)
    gate.set()
    assert fiber.close()


def test_an_idle_fiber_holds_under_two_kilobytes_even_after_a_backlog():
    tracemalloc.start()
    fibers = [LoopFiber(dispatch=lambda run: run()) for _ in range(50)]
    for fiber in fibers:
        fiber.pause()
        for _ in range(500):
            fiber.enqueue(int)
        fiber.resume()
    gc.collect()
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*fibers*")])
    tracemalloc.stop()
    assert sum(trace.size for trace in ours.traces) / len(fibers) < 2000


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_thread_fiber_has_one_thread_which_ends_with_it(ending):
    fiber, threads = ThreadFiber(), set()
    for _ in range(50):
        fiber.enqueue(lambda: threads.add(threading.current_thread()))
    thread = fiber._thread
    if ending == "closed":
        fiber.close()
    else:
        del fiber
        gc.collect()
    thread.join(30)
    assert (threads, thread.is_alive()) == ({thread}, False)


def test_timers_share_one_thread_that_exists_only_while_one_is_pending():
    code = """
import threading
from listener.fibers import PoolFiber
print(threading.active_count())
timers = [PoolFiber().schedule(3600, print) for _ in range(50)]
[thread] = set(threading.enumerate()) - {threading.current_thread()}
for timer in timers: timer.cancel()
thread.join()
print(threading.active_count())
"""
    assert python("-c", code) == ["1", "1"]


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_pool_fibers_and_timers_work_in_a_forked_child():
    code = """
import os, threading
from listener.fibers import PoolFiber
def tick():
    done = threading.Event()
    PoolFiber().schedule(0.001, done.set)
    print(done.wait(30), flush=True)
PoolFiber().schedule(3600, print)
tick()
if os.fork() == 0: tick()
else: os.wait()
"""
    assert python("-c", code) == ["True", "True"]


async def test_a_loop_fiber_awaits_each_coroutine_before_the_next():
    ran = []

    async def work(name):
        ran.append(name)
        await asyncio.sleep(0)
        ran.append(name)

    async with LoopFiber() as fiber:
        fiber.enqueue(work, "a")
        fiber.enqueue(ran.append, "plain")
        fiber.enqueue(lambda: work("b"))
    assert ran == ["a", "a", "plain", "b", "b"]


async def test_a_task_that_spawns_an_asyncio_task_does_not_wait_for_it():
    gate = asyncio.Event()
    async with LoopFiber() as fiber:
        fiber.enqueue(asyncio.create_task, gate.wait())
        fiber.enqueue(gate.set)
    assert gate.is_set()


async def test_a_coroutine_that_fails_or_is_cancelled_from_within_stops_no_other():
    errors = []

    async def raising(error):
        raise error

    async with LoopFiber(executor=FailSafeExecutor(errors.append)) as fiber:
        for error in (asyncio.CancelledError, KeyError):
            fiber.enqueue(raising, error)
    assert [type(error) for error in errors] == [asyncio.CancelledError, KeyError]


async def test_a_context_set_before_a_batch_reaches_its_coroutines_and_nothing_else():
    room, seen = contextvars.ContextVar("room", default=None), []

    async def look():
        seen.append(room.get())

    async with LoopFiber(executor=BeforeAfterExecutor(lambda: room.set("lobby"), int)) as fiber:
        fiber.enqueue(look)
    assert (seen, room.get()) == (["lobby"], None)


def test_a_loop_that_ends_says_what_it_left_and_refuses_more(caplog):
    async def main():
        fiber, started = LoopFiber(), asyncio.Event()
        for task in (started.set, asyncio.Event().wait, print):
            fiber.enqueue(task)
        await started.wait()
        return fiber

    fiber = asyncio.run(main())
    assert "1 tasks still queued" in caplog.text
    with pytest.raises(FiberClosed, match="event loop is closed"):
        fiber.enqueue(print)
    assert not fiber.close()


def test_a_dispatcher_that_refuses_fails_the_enqueue_and_leaves_the_fiber_usable():
    ran, dispatchers = [], [lambda run: run(), lambda run: 1 / 0]
    fiber = LoopFiber(dispatch=lambda run: dispatchers.pop()(run))
    with pytest.raises(ZeroDivisionError):
        fiber.enqueue(ran.append, "refused")
    fiber.enqueue(ran.append, "accepted")
    assert ran == ["accepted"]


def test_a_fiber_that_cannot_await_says_so():
    errors = []
    with StubFiber(executor=FailSafeExecutor(errors.append)) as fiber:
        fiber.enqueue(asyncio.sleep, 0)
    assert "only a LoopFiber" in str(errors[0])


def test_a_wrong_loop_or_pool_is_refused_with_the_fix():
    with pytest.raises(TypeError, match="dispatch="):
        LoopFiber()
    with pytest.raises(TypeError, match="dispatch="):
        PoolFiber(ThreadPoolExecutor(1))


def test_a_stub_fiber_runs_only_when_told_and_each_timer_at_its_own_time():
    fiber, ran = StubFiber(), []
    fiber.enqueue(fiber.enqueue, ran.append, "inner")
    fiber.schedule(0.1, lambda: ran.append(fiber.now), every=0.1)
    assert fiber.run_batch() and ran == []
    fiber.advance(0.3)
    assert ran == ["inner", 0.1, 0.2, 0.3]


EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_rooms_example_loads_each_room_before_its_players_join(tmp_path):
    lines = python(EXAMPLES / "rooms.py", cwd=tmp_path)
    for room in ("lobby", "arena", "garden"):
        assert [line for line in lines if line.startswith(room)] == [
            f"{room}: loaded, with host inside",
            f"{room}: red joins host",
            f"{room}: blue joins host, red",
        ]


def test_the_observers_example_needs_no_settings(tmp_path):
    assert sorted(python(EXAMPLES / "observers.py", cwd=tmp_path)) == [
        "2 prices seen, the lowest 1.95",
        "tea now costs 1.95",
        "tea now costs 2.10",
        "work detected in orders: 3 items",
    ]
