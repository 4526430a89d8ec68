"""The supervisor, with real processes."""

import asyncio
import contextlib
import io
import os
import runpy
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from listener.scaling import LocalProcesses, orphan_reaper
from listener.scaling.supervisor import Supervisor
from tests.support.waiting import until, wait_until
from triggers._runtime.backoff import Backoff

QUICK = Backoff(0.01, 0.08)


def _python(code):
    return [sys.executable, "-I", "-S", "-c", code]


def _trapping(folder, on_term):
    """Leaves a file named for its pid once it is ready for the signal."""
    return _python(
        "import os, pathlib, signal, time\n"
        f"note = pathlib.Path({str(folder)!r}, str(os.getpid()))\n"
        f"signal.signal(signal.SIGTERM, lambda *_: {on_term})\n"
        "note.touch()\n"
        "time.sleep(100)"
    )


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_it_keeps_the_number_asked_for_and_leaves_nothing_behind(tmp_path):
    before = set(psutil.Process().children()), set(threading.enumerate()), asyncio.all_tasks()
    command = _trapping(tmp_path, "(note.write_text('asked'), os._exit(0))")
    async with contextlib.AsyncExitStack() as stack:
        supervisor = Supervisor(command, restarts=QUICK)
        stack.push_async_callback(supervisor.close)
        supervisor.scale(2)
        await until(lambda: len(list(tmp_path.iterdir())) == 2)
        os.kill(supervisor.pids[0], signal.SIGKILL)
        await until(lambda: len(list(tmp_path.iterdir())) == 3)
        supervisor.scale(1)
        await until(lambda: len(supervisor.pids) == 1)
    assert sorted(note.read_text() for note in tmp_path.iterdir()) == ["", "asked", "asked"]
    assert set(psutil.Process().children()) <= before[0]
    await until(lambda: set(threading.enumerate()) <= before[1])
    assert asyncio.all_tasks() <= before[2]


@pytest.mark.parametrize("command", [_python("raise SystemExit(3)"), ["/no/such/program"]])
async def test_a_copy_that_keeps_failing_is_restarted_with_growing_delays(command, caplog):
    supervisor = Supervisor(command, restarts=QUICK)
    supervisor.scale(1)

    def delays():
        return [record.args[1] for record in caplog.records if "starting another" in record.msg]

    await until(lambda: len(delays()) >= 4)
    await supervisor.close()
    assert delays()[0] < delays()[1] < delays()[2] < delays()[3]


async def test_a_copy_that_will_not_stop_is_killed_after_its_grace(tmp_path):
    supervisor = Supervisor(_trapping(tmp_path, "None"), grace=0.05)
    supervisor.scale(1)
    await until(lambda: list(tmp_path.iterdir()) and supervisor.pids)
    process = psutil.Process(supervisor.pids[0])
    await supervisor.close()
    assert _is_gone(process)


async def test_a_retired_copy_is_waited_for_past_its_grace_until_the_supervisor_closes(tmp_path):
    command = _trapping(tmp_path, "note.write_text(note.read_text() + 'asked')")
    supervisor = Supervisor(command, grace=0, retire_signal=signal.SIGTERM)
    supervisor.scale(1)
    await until(lambda: list(tmp_path.iterdir()) and supervisor.pids)
    process = psutil.Process(supervisor.pids[0])
    supervisor.scale(0)
    await until(next(tmp_path.iterdir()).read_text)
    assert not _is_gone(process)
    await supervisor.close()
    assert _is_gone(process)


def test_killing_the_supervisor_leaves_no_orphans():
    script = f"""
import asyncio
from listener.scaling.supervisor import Supervisor

async def main():
    supervisor = Supervisor({_python("import time; time.sleep(100)")!r})
    supervisor.scale(2)
    while len(supervisor.pids) < 2:
        await asyncio.sleep(0.01)
    await supervisor._update_reaper()
    print(flush=True)
    await asyncio.sleep(100)

asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(children) == 3  # With the orphan reaper.
    assert wait_until(lambda: all(map(_is_gone, children)))


async def test_local_processes_report_the_cpu_that_they_use():
    target = LocalProcesses(_python("while True: pass"))
    assert target.cpu() == 0
    await target.scale(1)
    try:
        assert 0 < await until(target.cpu) <= 1
    finally:
        await target.close()


def test_the_reaper_goes_on_past_a_dead_pid_that_raises_a_plain_os_error(monkeypatch):
    stopped = []

    def kill(pid, number):
        if pid == 1:
            raise OSError(22, "The parameter is incorrect")  # As on Windows.
        stopped.append((pid, number))

    monkeypatch.setattr(os, "kill", kill)
    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n1 2\n"))
    runpy.run_path(orphan_reaper.__file__, run_name="__main__")
    assert stopped == [(2, signal.SIGTERM)]
