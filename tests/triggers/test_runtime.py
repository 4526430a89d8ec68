"""Time, threads and tasks, as every package uses them."""

import asyncio
import math
import os
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
from pydantic import ValidationError

from tests.triggers.recording import Deployed, running, until
from triggers import ConfigurationError, WakeqError
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import seconds
from triggers._runtime.credentials import as_async
from triggers._runtime.forks import PerProcess
from triggers._runtime.loop_thread import block_on, call_on
from triggers._runtime.pool import ThreadPool
from triggers._runtime.tasks import Signal, Tasks
from triggers._runtime.text import describe
from triggers._runtime.user_code import UserCode


@pytest.mark.parametrize(("failures", "ceiling"), [(1, 1), (2, 2), (4, 8), (5, 10), (10**6, 10)])
def test_backoff_doubles_up_to_its_cap_with_jitter(failures, ceiling):
    delays = {Backoff(1, 10).delay(failures) for _ in range(50)}
    assert 0.75 * ceiling <= min(delays) < max(delays) <= ceiling


def test_a_duration_is_seconds_or_a_timedelta():
    assert seconds(90, "lease") == seconds(timedelta(minutes=1.5), "lease") == 90.0


@pytest.mark.parametrize("duration", ["5", None, True, -1, math.nan, math.inf, timedelta(days=1)])
def test_a_bad_duration_is_refused_by_name(duration):
    with pytest.raises((TypeError, ValueError), match="lease must be"):
        seconds(duration, "lease", most=60)


def test_an_error_never_shows_a_key_or_a_signature():
    error = WakeqError("AccountKey=hush==;SharedAccessKey=hush at /?sv=1&sig=hush&x sig%3Dhush")
    assert "hush" not in str(error) + repr(error)


def test_an_error_is_described_in_one_short_line_without_its_input():
    with pytest.raises(ValidationError) as invalid:
        Deployed(version="hush")
    assert "version" in describe(invalid.value) and "hush" not in describe(invalid.value)
    assert describe(ValueError("a\nb\x1b")) == "ValueError: a\\nb\\x1b"
    assert len(describe(ValueError("x" * 9999))) == 500


async def test_a_blocking_credential_is_asked_off_the_loop():
    class Credential:
        def get_token(self, *scopes):
            return threading.current_thread(), scopes

    thread, scopes = await as_async(Credential()).get_token("scope")
    assert (thread is threading.current_thread(), scopes) == (False, ("scope",))
    with pytest.raises(ConfigurationError, match="token credential"):
        as_async("a key")


def test_a_blocking_call_on_the_shared_loop_is_an_error_and_not_a_deadlock():
    async def nested():
        block_on(asyncio.sleep(0))

    assert block_on(asyncio.sleep(0, "result")) == "result"
    with pytest.raises(RuntimeError, match="AsyncEventBus"):
        block_on(nested())


def test_a_call_for_an_ended_loop_is_dropped():
    loop, calls = asyncio.new_event_loop(), []
    loop.close()
    call_on(loop, lambda: calls.append(1))
    assert calls == []


async def test_a_pool_grows_to_its_limit_and_has_no_threads_when_idle():
    def threads():
        return [thread for thread in threading.enumerate() if thread.name == "bounded"]

    pool, gate, started = ThreadPool(3, linger=0.01, name="bounded"), threading.Event(), []
    assert not threads()
    futures = [pool.submit(lambda: (started.append(1), gate.wait())) for _ in range(10)]
    await until(lambda: len(started) == 3)
    assert len(threads()) == 3
    gate.set()
    await until(lambda: not threads())
    assert all(future.done() for future in futures)


def test_a_pool_loses_no_work_while_its_threads_expire():
    pool = ThreadPool(2, linger=0.00002)
    assert all(pool.submit(int, number).result(30) == number for number in range(1000))


def test_a_pool_that_cannot_start_a_thread_refuses_the_work_and_recovers(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool, ran = ThreadPool(1), []
    with monkeypatch.context() as exhausted, pytest.raises(RuntimeError):
        exhausted.setattr(threading.Thread, "start", refuse)
        pool.submit(ran.append, "refused")
    pool.submit(ran.append, "accepted").result(30)
    assert ran == ["accepted"]


def test_threads_that_ask_at_once_share_one_per_process_value():
    made, all_asking = [], threading.Barrier(8)

    def make():
        made.append(os.urandom(100_000))  # This releases the GIL, so other threads get a turn.
        return made[-1]

    def ask():
        all_asking.wait(30)
        return value.get()

    value, pool = PerProcess(make), ThreadPool()
    assert value.get_if_made() is None
    answers = [pool.submit(ask) for _ in range(8)]
    assert [*{answer.result(30) for answer in answers}] == made


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"], ids=["Python", "C"])
def test_a_forked_child_gets_threads_of_its_own(fork):
    code = f"""
import asyncio, ctypes, os, time
from triggers._runtime.loop_thread import block_on
from triggers._runtime.pool import ThreadPool
pool = ThreadPool(1, linger=60)
def use():
    print(pool.submit(os.getpid).result(20) == block_on(asyncio.sleep(0, os.getpid())), flush=True)
use()
time.sleep(0.2)  # A fork in C is safe only while no other thread is waiting for the GIL.
if {fork}() == 0:
    use()
    os._exit(0)
os.wait()
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    assert subprocess.check_output(command, timeout=60).split() == [b"True", b"True"]


async def test_background_tasks_report_failures_and_can_be_cancelled():
    async def fail():
        raise KeyError

    errors = []
    tasks = Tasks(errors.append)
    tasks.spawn(fail())
    tasks.spawn(asyncio.Event().wait())
    await until(lambda: errors)
    await tasks.join(0)
    assert len(tasks) == 1
    await tasks.cancel()
    assert (len(tasks), [type(error) for error in errors]) == (0, [KeyError])


async def test_a_signal_wakes_only_those_who_wait_now():
    signal = Signal()
    signal.notify()
    assert not await signal.wait(0)
    asyncio.get_running_loop().call_soon(signal.notify)
    assert await signal.wait()


async def test_cancelling_a_call_to_a_users_function_is_still_a_cancellation():
    async with running(UserCode("test").call(asyncio.Event().wait)) as call:
        await asyncio.sleep(0)
    assert call.cancelled()


async def test_cancelling_also_ends_a_task_that_is_spawned_meanwhile():
    tasks = Tasks()

    async def spawn_another_when_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            tasks.spawn(asyncio.Event().wait())

    tasks.spawn(spawn_another_when_cancelled())
    await asyncio.sleep(0)
    await tasks.cancel(10)
    assert not tasks
