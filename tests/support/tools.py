"""Installs the programs that tests need, from conda-forge or npm, and finds ports for them."""

import contextlib
import fcntl
import shutil
import socket
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".tools"
HOST = "127.0.0.1"


def is_installed(home):
    return (home / "installed").exists()


def install_from_conda(home, packages, needs):
    """Give the folder of the programs. `needs` is the error if there is no micromamba."""
    command = ["micromamba", "create", "--quiet", "--yes", "--prefix", home]
    command += ["--override-channels", "--channel", "conda-forge"]
    _install_once(home, [*command, *packages], needs)
    return home / "bin"


def install_from_npm(home, packages):
    """Give the folder of the packages."""
    command = ["npm", "install", "--prefix", home, "--no-package-lock", "--no-audit", "--no-fund"]
    command += ["--ignore-scripts", "--loglevel=error"]
    needs = "The tests need Node 20 or later, with npm on the PATH"
    _install_once(home, [*command, *packages], needs)
    return home / "node_modules"


def _install_once(home, command, needs):
    home.parent.mkdir(exist_ok=True)
    with open(home.with_name(f"{home.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_installed(home):
            if not shutil.which(command[0]):
                raise RuntimeError(needs)
            shutil.rmtree(home, ignore_errors=True)
            subprocess.run(command, check=True)
            (home / "installed").touch()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
