"""Installs the programs that tests need from conda-forge."""

import fcntl
import shutil
import subprocess


def is_installed(home):
    return (home / "installed").exists()


def install(home, packages, needs):
    """Give the folder of the programs. `needs` is the error if there is no micromamba."""
    home.parent.mkdir(exist_ok=True)
    with open(home.with_name(f"{home.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_installed(home):
            if not shutil.which("micromamba"):
                raise RuntimeError(needs)
            shutil.rmtree(home, ignore_errors=True)
            command = ["micromamba", "create", "--quiet", "--yes", "--prefix", home]
            command += ["--override-channels", "--channel", "conda-forge"]
            subprocess.run([*command, *packages], check=True)
            (home / "installed").touch()
    return home / "bin"
