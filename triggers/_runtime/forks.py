"""Keeps a forked child away from its parent's connections, threads and work."""

import contextlib
import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

T = TypeVar("T")

depth = 0
"""How many forks led to this process. It is quicker to read than the pid, but misses C forks."""


def in_each_child(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


@in_each_child
def _count_fork() -> None:
    global depth
    depth += 1


class PerProcess(Generic[T]):
    """A value that each process makes for itself, on first use.

    It goes by the pid, because servers that fork in C, such as uWSGI, skip Python's fork hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        # A lock that was held during a fork stays held in the child, so each process has its own.
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> T:
        """Any thread may call this. `make` is called once in each process."""
        try:
            return self._values[os.getpid()]
        except KeyError:
            pass
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.RLock()):
            if pid not in self._values:
                for inherited in self._values.values():
                    never_finalize(inherited)
                # The parent's entry is dropped, since a later child may be given the same pid.
                self._values = {pid: self._make()}
        return self._values[pid]

    def get_if_made(self) -> T | None:
        return self._values.get(os.getpid())


def never_finalize(owner: object) -> None:
    """Keep `owner` for ever. A child that finalized it would close its parent's connections."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def exit_child(error: BaseException | None) -> NoReturn:
    """End a child that user code forked, and that has now returned or raised into wakeq."""
    code = error.code if isinstance(error, SystemExit) else error
    with contextlib.suppress(Exception):
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code if isinstance(code, int) else int(code is not None))
