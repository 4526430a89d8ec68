"""A script that stops a supervisor's processes if the supervisor is killed.

Each line of input lists the processes that are alive. Input ends when the supervisor does.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    alive: list[str] = []
    for line in sys.stdin:
        alive = line.split()
    for pid in alive:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGTERM)
