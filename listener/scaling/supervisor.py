"""Keeps a given number of copies of a command alive.

supervisor = Supervisor([sys.executable, "worker.py"])
supervisor.scale(4)         # on a running event loop; returns at once
await supervisor.close()    # SIGTERM to each, and wait
"""

import asyncio
import contextlib
import logging
import subprocess
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence
from typing import Any

from listener.scaling import orphan_reaper
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks

log = get_logger("wakeq.scaling")

_HEALTHY_AFTER = 30.0
RESTARTS = Backoff(0.5, 30)

# A child in our process group would get both Ctrl-C and our own signal, and a second signal makes
# a listener exit at once. On Windows, Ctrl-Break can be sent only to a whole group.
if sys.platform == "win32":
    _OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    _OWN_GROUP: dict[str, Any] = {"start_new_session": True}


class Supervisor:
    """A copy that ends by itself is restarted with backoff. One that must stop gets SIGTERM,
    and SIGKILL after `grace` seconds. If this process is killed, every copy gets SIGTERM.
    On Windows, Ctrl-Break takes the place of SIGTERM.

    With `retire_signal`, a copy that `scale` stops gets that signal instead. Until `close`, it may
    then take as long as it needs.

    With `restarts=None`, each copy runs once, and `failures` counts those that did not exit with 0.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        grace: float = 40,
        retire_signal: int | None = None,
        restarts: Backoff | None = RESTARTS,
    ) -> None:
        if isinstance(command, str) or not command:
            raise ValueError(f"command must be a list of words, not {command!r}")
        self._command, self._grace, self._restarts = command, grace, restarts
        self._stop_requests: list[asyncio.Future[None]] = []
        self._retire_signal = retire_signal
        self._closing, self._progress = False, Signal()
        self._tasks = Tasks()
        self._reaper: Process | None = None
        self._reaper_lock = asyncio.Lock()
        self.failures = 0
        self.pids: list[int] = []
        """The copies that are alive, those that are stopping included."""

    @property
    def wanted(self) -> int:
        return len(self._stop_requests)

    def scale(self, copies: int) -> None:
        """Begin to start copies, or to stop the newest."""
        while self.wanted < copies:
            self._stop_requests.append(asyncio.get_running_loop().create_future())
            self._tasks.spawn(self._keep_alive(self._stop_requests[-1]))
        while self.wanted > copies:
            self._stop_requests.pop().set_result(None)

    async def join(self) -> None:
        """Wait until no copy is running or to be restarted."""
        await self._tasks.join()

    async def close(self) -> None:
        """Stop every copy, and wait until they have gone. `scale` may be called again."""
        self._closing = True
        self._progress.notify()
        self.scale(0)
        await self._tasks.join()
        self._closing = False

    async def _keep_alive(self, stop_requested: asyncio.Future[None]) -> None:
        failures = 0
        while not stop_requested.done():
            began = monotonic()
            status, ending = await self._run_once(stop_requested)
            if not self._restarts:
                self.failures += status != 0
                log.log(logging.INFO if status == 0 else logging.WARNING, "%s", ending)
                return
            if not stop_requested.done():
                failures = 1 if monotonic() - began >= _HEALTHY_AFTER else failures + 1
                delay = self._restarts.delay(failures)
                log.warning("%s; starting another in %.1f s", ending, delay)
                await asyncio.wait([stop_requested], timeout=delay)

    async def _run_once(self, stop_requested: asyncio.Future[None]) -> tuple[int | None, str]:
        """Run one copy. Returns its exit status, and a sentence about how it ended."""
        try:
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=DEVNULL, **_OWN_GROUP
            )
        except OSError as error:
            return None, f"A worker process could not start: {error}"
        self.pids.append(process.pid)
        log.info("Worker process %d started", process.pid)
        ended = asyncio.ensure_future(process.wait())
        try:
            await self._update_reaper()
            either: list[asyncio.Future[int] | asyncio.Future[None]] = [ended, stop_requested]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            await self._retire(process, ended)
        finally:
            await self._stop(process, ended)
            self.pids.remove(process.pid)
            await self._update_reaper()
        status = process.returncode
        return status, f"Worker process {process.pid} ended with status {status}"

    async def _retire(self, process: Process, ended: asyncio.Future[int]) -> None:
        if not self._retire_signal or self._closing:
            return
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(self._retire_signal)
        ended.add_done_callback(lambda _: self._progress.notify())
        while not (ended.done() or self._closing):
            await self._progress.wait()

    async def _stop(self, process: Process, ended: asyncio.Future[int]) -> None:
        orphan_reaper.ask_to_stop(process.send_signal)
        await asyncio.wait([ended], timeout=self._grace)
        if not ended.done():
            log.warning("Worker process %d is killed after %g s", process.pid, self._grace)
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        await process.wait()

    async def _update_reaper(self) -> None:
        """Tell the orphan reaper which copies are alive. It runs only while there are some."""
        async with self._reaper_lock:
            if self.pids and (not self._reaper or self._reaper.returncode is not None):
                self._reaper = await asyncio.create_subprocess_exec(
                    sys.executable,
                    "-I",
                    "-S",
                    orphan_reaper.__file__,
                    stdin=PIPE,
                    **_OWN_GROUP,
                )
            if self._reaper and self._reaper.stdin:
                self._reaper.stdin.write(" ".join(map(str, self.pids)).encode() + b"\n")
                if not self.pids:
                    self._reaper.stdin.close()
                    await self._reaper.wait()
                    self._reaper = None
