"""Fibers against other ways to run each key's tasks in order."""

import asyncio
import gc
import statistics
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pykka

from benchmarks.report import Results
from listener.fibers import LoopFiber, PoolFiber, StubFiber

KEYS, TASKS_PER_KEY = 2000, 100


class Key:
    """The work that every contender does: count one key's tasks, if they come in order."""

    def __init__(self, tasks):
        self.seen, self.tasks, self.done = 0, tasks, threading.Event()

    def handle(self, number):
        if number == self.seen:
            self.seen += 1
            if self.seen == self.tasks:
                self.done.set()


class KeyActor(pykka.ThreadingActor):
    def __init__(self, key):
        super().__init__()
        self.on_receive = key.handle


def pool_fibers(keys, cleanup):
    return [(cleanup.enter_context(PoolFiber()).enqueue, key.handle) for key in keys]


def asyncio_loop(keys, cleanup):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    cleanup.callback(loop.close)
    cleanup.callback(thread.join)
    cleanup.callback(loop.call_soon_threadsafe, loop.stop)
    return [(loop.call_soon_threadsafe, key.handle) for key in keys]


def executor_per_key(keys, cleanup):
    executors = [cleanup.enter_context(ThreadPoolExecutor(1)) for _ in keys]
    for executor in executors:
        executor.submit(int).result()  # Start its thread before the clock does.
    return [(executor.submit, key.handle) for executor, key in zip(executors, keys, strict=True)]


def pykka_per_key(keys, cleanup):
    cleanup.callback(pykka.ActorRegistry.stop_all)
    return [(lambda actor, number: actor.tell(number), KeyActor.start(key)) for key in keys]


def tasks_per_second(contender, key_count, tasks_per_key):
    """One thread feeds the keys in rotation. Timed until every task has run, without setup."""
    keys = [Key(tasks_per_key) for _ in range(key_count)]
    with ExitStack() as cleanup:
        lanes = contender(keys, cleanup)
        gc.collect()
        start = time.perf_counter()
        for number in range(tasks_per_key):
            for send, target in lanes:
                send(target, number)
        if not all(key.done.wait(300) for key in keys):
            raise RuntimeError(f"{contender.__name__} lost or reordered a task")
        return key_count * tasks_per_key / (time.perf_counter() - start)


def idle_fiber_bytes(count):
    """Memory held by a fiber that has worked through a backlog and is idle again."""
    tracemalloc.start()
    fibers = [PoolFiber() for _ in range(count)]
    done = threading.Semaphore(0)
    for fiber in fibers:
        fiber.pause()
        for _ in range(TASKS_PER_KEY):
            fiber.enqueue(int)
        fiber.enqueue(done.release)
        fiber.resume()
    for _ in fibers:
        done.acquire()
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / count


def busy_keys_per_second(count):
    """What `serial_by` asks for each key: make a fiber, enqueue, pause, resume and drop it."""

    def inline(run):
        run()

    start = time.perf_counter()
    for _ in range(count):
        fiber = LoopFiber(dispatch=inline)
        fiber.enqueue(fiber.pause)
        fiber.resume()
    return count / (time.perf_counter() - start)


class Reusable:
    __slots__ = ("free", "key", "number")

    def __init__(self, free):
        self.free = free

    def execute(self):
        self.key.handle(self.number)

    def release(self):
        self.free.append(self)


def action_speedup(backlog, total):
    """The rate of reusable actions over that of `(fn, args)`, with `backlog` tasks queued."""
    fiber, key, free = StubFiber(), Key(-1), []

    def calls():
        for number in range(backlog):
            fiber.enqueue(key.handle, number)

    def actions():
        for number in range(backlog):
            action = free.pop()
            action.key, action.number = key, number
            fiber.enqueue(action)

    def seconds(fill):
        gc.collect()
        start = time.perf_counter()
        for _ in range(total // backlog):
            fill()
            fiber.run_pending()
        return time.perf_counter() - start

    plain = seconds(calls)
    free.extend(Reusable(free) for _ in range(backlog))
    return plain / seconds(actions)


def run(quick):
    """Rates are medians of five runs; the slow contenders, with a thread per key, run once."""
    keys, total = (KEYS // 20, 20_000) if quick else (KEYS, 1_000_000)

    def rate(contender, runs):
        rates = (tasks_per_second(contender, keys, TASKS_PER_KEY) for _ in range(runs))
        return statistics.median(rates)

    results, fibers = Results(), rate(pool_fibers, 5)
    results.note(f"{keys:,} pool fibers, {TASKS_PER_KEY} tasks each", fibers, "{} tasks/s")
    for rival, contender, runs in [
        ("one asyncio loop's `call_soon_threadsafe`", asyncio_loop, 5),
        ("a `ThreadPoolExecutor(1)` per key", executor_per_key, 1),
        ("a Pykka actor per key", pykka_per_key, 1),
    ]:
        results.note(f"Over {rival}", fibers / rate(contender, runs), "{}x")
    results.note("An idle fiber", idle_fiber_bytes(keys), "{} bytes")
    results.note("Make, enqueue, pause and resume", busy_keys_per_second(total // 10), "{} keys/s")
    for backlog in (100, total):
        speedup = action_speedup(backlog, total)
        results.note(f"Reusable actions over `(fn, args)`, {backlog:,} deep", speedup, "{}x")
    return [results]
