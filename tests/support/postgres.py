"""Installs and runs a real PostgreSQL on loopback. As a script, only installs."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support import tools
from tests.support.tools import HOST
from tests.support.waiting import wait_until

# PostgreSQL refuses to run as root, and the user it then runs as may be barred from the checkout.
_IS_ROOT = os.geteuid() == 0
_TOOLS = Path("/var/cache/wakeq-tests") if _IS_ROOT else tools.FOLDER
_HOME = _TOOLS / "postgresql"


def can_install():
    return bool(_installed() or shutil.which("micromamba"))


def _installed():
    """The folder of our own programs, or else of Debian's."""
    if tools.is_installed(_HOME):
        return _HOME / "bin"
    return max((p.parent for p in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)


def install():
    """Give the folder of initdb and postgres, installing them on first need."""
    needs = "The outbox's tests need PostgreSQL, or micromamba on the PATH"
    return _installed() or tools.install_from_conda(_HOME, ["postgresql"], needs)


class Postgres:
    """A new server. Unless it is `durable`, its commits do not wait for the disk."""

    def __init__(self, durable=False):
        self._durable, self._password = durable, secrets.token_hex(16)

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._start(install())
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def new_database(self):
        """The SQLAlchemy URL of an empty database."""
        name = f"d{secrets.token_hex(8)}"
        with self._connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://{self._address}/{name}"

    def _connect(self):
        return psycopg.connect(f"postgresql://{self._address}/postgres", autocommit=True)

    def _start(self, programs):
        [port] = tools.free_ports(1)
        self._address = f"wakeq:{self._password}@{HOST}:{port}"
        (self._folder / "password").write_text(self._password)
        how = {"cwd": self._folder, "env": {}}
        if _IS_ROOT:
            shutil.chown(self._folder, "nobody")
            how |= {"user": "nobody", "extra_groups": []}
        log = self._stack.enter_context(open(self._folder / "log", "a"))  # noqa: SIM115
        initdb = [programs / "initdb", "--pgdata=data", "--username=wakeq", "--pwfile=password"]
        initdb += ["--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        subprocess.run(initdb, stdout=log, check=True, **how)
        command = [programs / "postgres", "-D", "data", "-h", HOST, "-p", str(port), "-k", ""]
        command += [] if self._durable else ["-F"]
        process = subprocess.Popen(command, stdout=log, stderr=log, **how)
        self._stack.callback(process.wait)
        self._stack.callback(process.send_signal, signal.SIGQUIT)  # Its children then end too.

        def ready():
            if process.poll() is not None:
                raise RuntimeError((self._folder / "log").read_text()[-4000:])
            with contextlib.suppress(psycopg.OperationalError), self._connect():
                return True

        wait_until(ready, 60)


if __name__ == "__main__":
    install()
