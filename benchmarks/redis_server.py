"""Installs and runs a Redis on loopback that syncs every write before it answers."""

import contextlib
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import redis

from tests.support import tools
from tests.support.tools import HOST
from tests.support.waiting import wait_until

_HOME = tools.FOLDER / "redis"


def _program():
    needs = "The embedded benchmark needs redis-server or micromamba on the PATH"
    own = shutil.which("redis-server")
    return own or tools.install_from_conda(_HOME, ["redis-server"], needs) / "redis-server"


@contextlib.contextmanager
def running_redis():
    """Gives its URL."""
    [port] = tools.free_ports(1)
    password = secrets.token_hex(16)
    url = f"redis://:{password}@{HOST}:{port}"
    command = [_program(), "--bind", HOST, "--port", str(port), "--requirepass", password]
    command += ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        process = subprocess.Popen([*command, "--logfile", "log"], cwd=folder)
        stack.callback(process.wait)
        stack.callback(process.kill)

        def ready():
            if process.poll() is not None:
                raise RuntimeError((folder / "log").read_text()[-4000:])
            with contextlib.suppress(redis.ConnectionError), redis.from_url(url) as client:
                return client.ping()

        wait_until(ready)
        yield url
