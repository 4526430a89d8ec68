"""How a long-running service stops: on request from any thread, on a failure, or on a signal."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from triggers._runtime.loop_thread import call_on
from triggers._runtime.pool import ThreadPool

_STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform == "win32":  # No process there can catch another's SIGTERM, but it can Ctrl-Break.
    _STOP_SIGNALS.append(signal.SIGBREAK)


class Lifecycle:
    """A service's request to stop, and the first failure that caused one."""

    def __init__(self) -> None:
        self.stopping = False
        self.failure: BaseException | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_seen = asyncio.Event()

    def stop(self) -> None:
        """Any thread may call this, also before the service has started."""
        self.stopping = True
        call_on(self._loop, self._stop_seen.set)

    def fail(self, error: BaseException) -> None:
        """Stop with an error that trying again will not mend."""
        self.failure = self.failure or error
        self.stop()

    async def wait(self) -> None:
        """Return once `stop` or `fail` has been called."""
        self._loop = asyncio.get_running_loop()
        if not self.stopping:
            await self._stop_seen.wait()

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


def run_until_signalled(
    serve: Callable[[], Coroutine[Any, Any, None]], stop: Callable[[], None]
) -> None:
    """Serve on a new event loop. SIGINT or SIGTERM calls `stop`, and a second exits at once."""
    signalled, pid = False, os.getpid()

    def on_signal(number: int, frame: object) -> None:
        nonlocal signalled
        if os.getpid() != pid:  # A handler's forked child, which has no listener to stop.
            signal.signal(number, before[signal.Signals(number)])
            signal.raise_signal(number)
            return
        if signalled:
            os._exit(128 + number)
        signalled = True
        stop()

    async def main() -> None:
        # The standard executor would keep its threads while the listener sleeps.
        asyncio.get_running_loop().set_default_executor(ThreadPool())
        await serve()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = _STOP_SIGNALS if on_main_thread else []
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        asyncio.run(main())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
