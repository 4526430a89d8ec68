"""Keeps a given number of copies of a command alive.

supervisor = Supervisor([sys.executable, "worker.py"])
supervisor.scale(4)         # on a running event loop; returns at once
await supervisor.close()    # SIGTERM to each, and wait
"""

import asyncio
import contextlib
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping, Sequence

from listener.scaling import warden
from triggers._runtime.backoff import Backoff
from triggers._runtime.clock import monotonic
from triggers._runtime.log import get_logger
from triggers._runtime.tasks import Signal, Tasks

log = get_logger("wakeq.scaling")

_STEADY_AFTER = 30.0
_RESTARTS = Backoff(0.5, 30)


class Supervisor:
    """A copy that ends unasked is restarted with backoff. One that is asked to stop gets SIGTERM,
    and SIGKILL after `grace` seconds. If this process is killed, every copy gets SIGTERM.

    With `retire_signal`, a copy that `scale` dismisses gets that instead, and until `close` it may
    take as long as it needs.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        grace: float = 40,
        retire_signal: int | None = None,
        env: Mapping[str, str] | None = None,
        restarts: Backoff = _RESTARTS,
    ) -> None:
        if isinstance(command, str) or not command:
            raise ValueError(f"command must be a list of words, not {command!r}")
        self._command, self._grace, self._env, self._restarts = command, grace, env, restarts
        self._dismissals: list[asyncio.Future[None]] = []
        self._retire_signal = retire_signal
        self._closing, self._progress = False, Signal()
        self._keepers = Tasks()
        self._warden: Process | None = None
        self._roll_call = asyncio.Lock()
        self.pids: list[int] = []
        """The copies that are alive, those that are stopping included."""

    @property
    def wanted(self) -> int:
        return len(self._dismissals)

    def scale(self, copies: int) -> None:
        """Begin to start copies, or to stop the newest."""
        while self.wanted < copies:
            self._dismissals.append(asyncio.get_running_loop().create_future())
            self._keepers.spawn(self._keep(self._dismissals[-1]))
        while self.wanted > copies:
            self._dismissals.pop().set_result(None)

    async def close(self) -> None:
        """Stop every copy, and wait until they have gone. `scale` may be called again."""
        self._closing = True
        self._progress.notify()
        self.scale(0)
        await self._keepers.join()
        self._closing = False

    async def _keep(self, dismissed: asyncio.Future[None]) -> None:
        failures = 0
        while not dismissed.done():
            began = monotonic()
            ending = await self._run_once(dismissed)
            if not dismissed.done():
                failures = 1 if monotonic() - began >= _STEADY_AFTER else failures + 1
                delay = self._restarts.delay(failures)
                log.warning("%s; starting another in %.1f s", ending, delay)
                await asyncio.wait([dismissed], timeout=delay)

    async def _run_once(self, dismissed: asyncio.Future[None]) -> str:
        """Says how the copy ended."""
        try:
            # In our session, Ctrl-C would reach it twice, and a second signal means "exit now".
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=DEVNULL, env=self._env, start_new_session=True
            )
        except OSError as error:
            return f"A worker process could not start: {error}"
        self.pids.append(process.pid)
        log.info("Worker process %d started", process.pid)
        ended = asyncio.ensure_future(process.wait())
        try:
            await self._tell_warden()
            either: list[asyncio.Future[int] | asyncio.Future[None]] = [ended, dismissed]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            await self._retire(process, ended)
        finally:
            await self._stop(process, ended)
            self.pids.remove(process.pid)
            await self._tell_warden()
        return f"Worker process {process.pid} ended with status {process.returncode}"

    async def _retire(self, process: Process, ended: asyncio.Future[int]) -> None:
        if not self._retire_signal or self._closing:
            return
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(self._retire_signal)
        ended.add_done_callback(lambda _: self._progress.notify())
        while not (ended.done() or self._closing):
            await self._progress.wait()

    async def _stop(self, process: Process, ended: asyncio.Future[int]) -> None:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            await asyncio.wait([ended], timeout=self._grace)
            if not ended.done():
                log.warning("Worker process %d is killed after %g s", process.pid, self._grace)
                process.kill()
        await process.wait()

    async def _tell_warden(self) -> None:
        """The warden lives only while a copy does."""
        async with self._roll_call:
            if self.pids and (not self._warden or self._warden.returncode is not None):
                self._warden = await asyncio.create_subprocess_exec(
                    sys.executable, "-I", "-S", warden.__file__, stdin=PIPE, start_new_session=True
                )
            if self._warden and self._warden.stdin:
                self._warden.stdin.write(" ".join(map(str, self.pids)).encode() + b"\n")
                if not self.pids:
                    self._warden.stdin.close()
                    await self._warden.wait()
                    self._warden = None
