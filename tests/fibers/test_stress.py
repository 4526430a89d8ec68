"""Order, mutual exclusion and no lost task, with threads racing on every operation."""

import contextlib
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from listener.fibers import FailSafeExecutor, FiberClosed, FiberFull, PoolFiber, ThreadPool

PRODUCERS = 6


@pytest.fixture(autouse=True)
def frequent_thread_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


class Witness:
    """Records tasks, and fails one that overlaps another."""

    def __init__(self):
        self.ran, self.errors = [], []
        self.executor = FailSafeExecutor(self.errors.append)
        self._alone = threading.Lock()

    def run(self, lane, number):
        assert self._alone.acquire(blocking=False), "two tasks ran at once"
        if number % 16 == 0:
            time.sleep(0)  # Invite another thread in.
        self.ran.append((lane, number))
        self._alone.release()

    def numbers(self, lane):
        return [number for its_lane, number in self.ran if its_lane == lane]


def together(*jobs):
    start = threading.Barrier(len(jobs))
    with ThreadPoolExecutor(len(jobs)) as threads:
        futures = [threads.submit(lambda job=job: (start.wait(), job())[1]) for job in jobs]
    return [future.result() for future in futures]


@pytest.mark.parametrize("max_queued", [None, 20])
@pytest.mark.parametrize("seed", range(3))
def test_producers_race_with_pause_resume_cancel_and_close(rig, seed, max_queued):
    witness, chance = Witness(), random.Random(seed)
    fiber = rig.make(executor=witness.executor, max_queued=max_queued)
    accepted = {lane: [] for lane in [*range(PRODUCERS), "first"]}
    cancelled, too_late = [], []

    def repeat(step):
        def job():
            with contextlib.suppress(FiberClosed):
                for number in range(1500):
                    with contextlib.suppress(FiberFull):
                        step(number)
                    if number % 8 == 0:
                        time.sleep(0)

        return job

    def producer(lane):
        def produce(number):
            fiber.enqueue(witness.run, lane, number)
            accepted[lane].append(number)

        return repeat(produce)

    def interrupt(number):
        fiber.pause(chance.choice([None, 0, 0.001]))
        time.sleep(0)
        fiber.resume(witness.run, "first", number)
        accepted["first"].append(number)

    def schedule_and_cancel(number):
        timer = fiber.schedule(0, witness.run, "timer", number)
        time.sleep(0.0001 * (number % 3))
        if timer.cancel():
            cancelled.append(number)
        elif not fiber.closed:
            too_late.append(number)

    def close():
        rig.until(lambda: len(witness.ran) > 200 * (seed + 1))
        return fiber.close(30)

    others = [repeat(interrupt), repeat(schedule_and_cancel), *map(producer, range(PRODUCERS))]
    assert together(close, *others)[0]
    assert (witness.errors, fiber.queued) == ([], 0)
    for lane in range(PRODUCERS):
        assert witness.numbers(lane) == accepted[lane]
    assert sorted(witness.numbers("first")) == accepted["first"]
    assert set(witness.numbers("timer")).isdisjoint(cancelled)
    assert set(witness.numbers("timer")).issuperset(too_late)


def test_no_wake_up_is_lost_as_the_fiber_goes_idle(rig):
    fiber, finished = rig.make(), []

    def ping():
        done = threading.Semaphore(0)
        for _ in range(100):
            fiber.enqueue(done.release)
            assert done.acquire(timeout=30)
        finished.append(True)

    together(ping, ping, ping, lambda: rig.until(lambda: len(finished) == 3))
    assert fiber.queued == 0


def test_many_fibers_share_a_small_pool_whose_threads_keep_expiring():
    pool, witnesses = ThreadPool(4, linger=0.0001), [Witness() for _ in range(100)]
    fibers = [PoolFiber(pool, executor=witness.executor) for witness in witnesses]

    def feed(lane):
        for number in range(30):
            for fiber, witness in zip(fibers, witnesses, strict=True):
                fiber.enqueue(witness.run, lane, number)

    together(*(lambda lane=lane: feed(lane) for lane in range(PRODUCERS)))
    for fiber, witness in zip(fibers, witnesses, strict=True):
        assert fiber.close(30) and witness.errors == []
        assert all(witness.numbers(lane) == list(range(30)) for lane in range(PRODUCERS))
