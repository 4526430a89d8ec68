"""The private folder in which the local bus's subscribers say where they listen."""

import contextlib
import errno
import os
import sys
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from triggers._runtime.log import get_logger
from triggers.errors import ConfigurationError, Unavailable, WakeqError

log = get_logger("wakeq.bus")

KEY_BYTES = 32
_SUFFIX = ".json"
_TRANSIENT = {errno.ENOENT, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class Registration(BaseModel, frozen=True, ser_json_bytes="hex", val_json_bytes="hex"):
    """One subscriber. A name is never used for a second registration, so senders cache them.

    If the frames ever change, rename a field here too. Each version then removes the other's
    registrations, which wakes their subscribers, instead of sending frames that they would drop.
    """

    port: int = Field(gt=0, lt=2**16)
    key: bytes = Field(min_length=KEY_BYTES, max_length=KEY_BYTES, repr=False)
    subjects: frozenset[str] | None


class Registry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_warned = False

    def add(self, name: str, registration: Registration) -> None:
        draft = self._folder / f"{name}.new"
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._check_owner(self._folder.stat())
            self._folder.chmod(0o700)
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(registration.model_dump_json().encode())
            draft.replace(self._path(name))
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise self._failure(error) from error

    def names(self) -> list[str]:
        try:
            files = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._failure(error) from error
        return [file.removesuffix(_SUFFIX) for file in files if file.endswith(_SUFFIX)]

    def contains(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    def read(self, name: str) -> Registration | None:
        """None if it has gone. One that is damaged, or from another version, is removed."""
        with contextlib.suppress(FileNotFoundError), open(self._path(name), "rb") as file:
            self._check_owner(os.fstat(file.fileno()))
            with contextlib.suppress(ValidationError):
                return Registration.model_validate_json(file.read())
            self._warn_of_unreadable()
        self.remove(name)
        return None

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _warn_of_unreadable(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "A subscriber in %s is registered by another version of wakeq, or its file is "
                "damaged. It misses this process's events, and notices new work a few seconds "
                "late. Run one version in every process that shares the folder.",
                self._folder,
            )

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{_SUFFIX}"

    def _check_owner(self, status: os.stat_result) -> None:
        if sys.platform != "win32" and status.st_uid != os.geteuid():
            raise ConfigurationError(
                f"The local bus in {self._folder} belongs to another user. Run every process as "
                "one user, or name a folder of your own."
            )

    def _failure(self, error: OSError) -> WakeqError:
        problem = f"The local bus cannot use {self._folder}: {error.strerror}."
        if error.errno in _TRANSIENT:
            return Unavailable(problem)
        return ConfigurationError(f"{problem} Name a folder that this user owns and can write to.")
