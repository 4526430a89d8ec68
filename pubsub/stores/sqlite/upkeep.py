"""Keeps the database file right as time passes: after a clock change, and after it empties."""

import contextlib
import socket
import sqlite3
import time
from collections.abc import Callable

_SMALLEST_STEP = 2.0  # Seconds. A smaller difference between the clocks is left alone.
_CLOCK_NOTED_EVERY = 1.0
_LEAST_FREE_BYTES = 8 * 2**20
_MOST_COPIED_BYTES = 64 * 2**20  # Other processes wait for the write lock during the copy.


def follow_clock(connection: sqlite3.Connection, wall_clock: Callable[[], float]) -> float:
    """Give the time. If the clock was set back, move delays and leases back with it.

    The file notes both clocks, so that whichever process writes first after a step corrects for
    it, once. Needs the write lock.
    """
    before, now, host = time.monotonic(), wall_clock(), socket.gethostname()
    noted = (now, time.monotonic(), host)
    connection.execute("CREATE TABLE IF NOT EXISTS clock (wall REAL, monotonic REAL, host TEXT)")
    if last := connection.execute("SELECT wall, monotonic, host FROM clock").fetchone():
        last_wall, last_monotonic, last_host = last
        # At least this much time has passed, even after a restart or on another host's clock.
        passed = max(before - last_monotonic, 0) if host == last_host else 0
        step = last_wall + passed - now
        if step > _SMALLEST_STEP:
            connection.execute(
                """UPDATE messages SET hidden_until = max(hidden_until - ?, 0)
                WHERE hidden_until > 0""",
                (step,),
            )
        elif now - last_wall < _CLOCK_NOTED_EVERY:
            return now
    connection.execute("REPLACE INTO clock (rowid, wall, monotonic, host) VALUES (1,?,?,?)", noted)
    return now


def is_mostly_free(connection: sqlite3.Connection) -> bool:
    """Whether `shrink` would give back much, and copy little."""
    (free_pages,) = connection.execute("PRAGMA freelist_count").fetchone()
    if not free_pages:
        return False
    (page_size,) = connection.execute("PRAGMA page_size").fetchone()
    (pages,) = connection.execute("PRAGMA page_count").fetchone()
    free, used = free_pages * page_size, (pages - free_pages) * page_size
    return bool(free >= max(_LEAST_FREE_BYTES, 3 * used) and used <= _MOST_COPIED_BYTES)


def shrink(connection: sqlite3.Connection) -> bool:
    """Give the free space back. False if the file is busy, or the disk has no room for the copy."""
    with contextlib.suppress(sqlite3.Error):
        connection.execute("VACUUM")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return True
    return False
