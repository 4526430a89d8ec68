"""Starts and waits for native threads, also where gevent has turned threads into greenlets.

An event loop needs one. asyncio keeps a running loop for each native thread, so a loop in a
greenlet would make all the program's other greenlets look like async code.
"""

import contextlib
import platform
import sys
import threading
from collections.abc import Callable
from typing import Any


def start_native_thread(run: Callable[[], None], name: str) -> None:
    """The thread does not keep the process alive."""
    if not (gevent := _gevent()):
        threading.Thread(target=run, name=name, daemon=True).start()
        return

    def run_among_others() -> None:
        with among_native_threads():
            run()

    # The Azure SDKs ask for this. Its first call runs a subprocess, which gevent allows only on
    # the main thread.
    platform.platform()
    gevent.monkey.get_original("_thread", "start_new_thread")(run_among_others, ())


def among_native_threads() -> contextlib.AbstractContextManager[object]:
    """Inside this, gevent does not take a wait for another native thread to be a deadlock."""
    if not (gevent := _gevent()):
        return contextlib.nullcontext()
    watcher = gevent.get_hub().loop.async_()
    watcher.start(lambda: None)
    return contextlib.closing(watcher)


def threads_are_greenlets() -> bool:
    return _gevent() is not None


def _gevent() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None
