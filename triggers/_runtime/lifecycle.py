"""Runs a service until SIGINT or SIGTERM; a second signal exits at once."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from triggers._runtime.pool import ThreadPool


def run_until_signalled(
    serve: Callable[[], Coroutine[Any, Any, None]], stop: Callable[[], None]
) -> None:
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
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        asyncio.run(main())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
