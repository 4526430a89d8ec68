"""A script that stops a supervisor's processes if the supervisor is killed.

Each line of input lists the processes that are alive. Input ends when the supervisor does.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from functools import partial

if sys.platform == "win32":
    # SIGTERM kills at once there. It is still needed where there is no console for Ctrl-Break.
    _STOP_SIGNALS = [signal.CTRL_BREAK_EVENT, signal.SIGTERM]
else:
    _STOP_SIGNALS = [signal.SIGTERM]


def ask_to_stop(send_signal: Callable[[int], None]) -> None:
    """Send the gentlest signal that can be sent. The process may have ended already."""
    for number in _STOP_SIGNALS:
        with contextlib.suppress(OSError):  # On Windows, a dead pid is no ProcessLookupError.
            return send_signal(number)
    return None


if __name__ == "__main__":
    alive: list[str] = []
    for line in sys.stdin:
        alive = line.split()
    for pid in alive:
        ask_to_stop(partial(os.kill, int(pid)))
