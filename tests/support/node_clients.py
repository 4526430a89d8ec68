"""Installs Azure's npm clients for queues and Service Bus. As a script, does only that."""

import fcntl
import shutil
import subprocess
from pathlib import Path

PACKAGES = {"@azure/storage-queue": "12.27.0", "@azure/service-bus": "7.9.5"}  # Run on Node 20.

_TOOLS = Path(__file__).parents[2] / ".tools"


def install():
    """Give the folder that holds the packages, installing them on first need."""
    home = _TOOLS / "-".join(["node-clients", *PACKAGES.values()])
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "install.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            if not shutil.which("npm"):
                raise RuntimeError("The Node tests need Node 20 or later, with npm on the PATH")
            quietly = ["--no-audit", "--no-fund", "--ignore-scripts", "--loglevel=error"]
            pinned = [f"{name}@{version}" for name, version in PACKAGES.items()]
            subprocess.run(
                ["npm", "install", "--prefix", home, "--no-package-lock", *quietly, *pinned],
                check=True,
            )
            (home / "installed").touch()
    return home / "node_modules"


if __name__ == "__main__":
    install()
