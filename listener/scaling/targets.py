"""What the agent scales: the `Target` protocol, local processes, and a user's callback."""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, Protocol

import psutil

from listener.scaling.supervisor import Supervisor
from triggers._runtime.clock import Duration, monotonic, seconds
from triggers._runtime.pool import ThreadPool
from triggers._runtime.user_code import UserCode

_CPU_SAMPLE = 0.5


class Target(Protocol):
    """A set of instances. A call that fails is reported, and made again.

    One whose instances finish all that they are running before they go, however long it takes, may
    say so with the attribute `retires = True`. It is then scaled in under load too.
    """

    async def current(self) -> int:
        """How many instances there are meant to be. The agent asks when it starts."""

    async def scale(self, instances: int) -> None:
        """Ask for this many. It need not wait for them."""

    def cpu(self) -> float | None:
        """The share of their machine that the instances use, if that is known."""

    async def close(self) -> None: ...


class LocalProcesses:
    """Copies of a command on this machine. They stop when the agent does.

    `retire_signal` is one on which the command takes no more work, finishes what it has, and exits.
    """

    def __init__(
        self, command: Sequence[str], *, grace: Duration = 40, retire_signal: int | None = None
    ) -> None:
        self._supervisor = Supervisor(
            command, grace=seconds(grace, "grace"), retire_signal=retire_signal
        )
        self.retires = bool(retire_signal)
        self._sampled: dict[int, psutil.Process] = {}
        self._sampled_at = self._cpu = 0.0

    async def current(self) -> int:
        return self._supervisor.wanted

    async def scale(self, instances: int) -> None:
        self._supervisor.scale(instances)

    def cpu(self) -> float:
        if monotonic() - self._sampled_at >= _CPU_SAMPLE:
            known, self._sampled, percent = self._sampled, {}, 0.0
            for pid in self._supervisor.pids:
                with contextlib.suppress(psutil.Error):
                    self._sampled[pid] = known.get(pid) or psutil.Process(pid)
                    percent += self._sampled[pid].cpu_percent()
            self._sampled_at = monotonic()
            self._cpu = min(1, percent / 100 / (psutil.cpu_count() or 1))
        return self._cpu

    async def close(self) -> None:
        await self._supervisor.close()


class Callback:
    """Calls `scale(instances)`, which may be a `def` or an `async def`.

    `current()` tells an agent that restarts how many instances there are. Without it, the agent
    takes it that there are none.
    """

    def __init__(
        self, scale: Callable[[int], object], current: Callable[[], object] | None = None
    ) -> None:
        if not callable(scale) or not (current is None or callable(current)):
            raise TypeError("a Callback takes functions: scale(instances), and perhaps current()")
        self._scale, self._current = scale, current
        self._user_code = UserCode("wakeq-target")
        # One thread, so that a call which timed out cannot take effect after a later one.
        self._user_code.pool = ThreadPool(1, name="wakeq-target")

    async def current(self) -> int:
        instances: int = await self._call(self._current) if self._current else 0
        return instances

    async def scale(self, instances: int) -> None:
        await self._call(self._scale, instances)

    def cpu(self) -> None:
        return None

    async def close(self) -> None:
        """The instances outlive the agent."""

    async def _call(self, fn: Callable[..., object], *args: int) -> Any:
        # The context is the calling agent's, not the one in which this object was made.
        return await self._user_code.call(fn, *args, context=copy_context())
