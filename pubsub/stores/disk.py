"""Makes private, durable folders and files, and turns disk failures into wakeq's errors."""

import errno
import os
from pathlib import Path

from pubsub.errors import StorageFull
from triggers.errors import ConfigurationError, Unavailable, WakeqError

THREAD_LINGER = 0.25
"""Seconds for which a thread that has done disk work waits for more."""

_TEMPORARY = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EBUSY, errno.EAGAIN}


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        if not folder.parent.exists():
            make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)


def create_file(path: Path) -> int:
    """Create a file that only its owner can read, and return its descriptor."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    return os.open(path, flags, 0o600)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` survive a power cut. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def full_error(folder: Path, cause: object) -> StorageFull:
    return StorageFull(
        f"There is no room to write in {folder} ({cause}). What was stored before is intact; "
        "free some space, or raise the quota."
    )


def unusable_error(folder: Path, cause: object) -> ConfigurationError:
    return ConfigurationError(
        f"The embedded store cannot use {folder} ({cause}). Set WAKEQ_STORAGE to a folder on a "
        "local disk that this user can write to."
    )


def temporary_error(folder: Path, cause: object) -> Unavailable:
    return Unavailable(f"The embedded store in {folder} is temporarily unavailable ({cause})")


def error_for(error: OSError, folder: Path) -> WakeqError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return full_error(folder, error.strerror)
    if error.errno == errno.EEXIST:
        return unusable_error(folder, f"{error.filename} is not a folder")
    if error.errno in _TEMPORARY:
        return temporary_error(folder, error.strerror)
    return unusable_error(folder, error.strerror)
