"""Installs and runs a Redis on loopback that syncs every write before it answers."""

import contextlib
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import redis

from tests.support import conda
from tests.support.waiting import wait_until

HOST = "127.0.0.1"
_HOME = Path(__file__).parents[1] / ".tools/redis"


def _program():
    needs = "The embedded benchmark needs redis-server or micromamba on the PATH"
    own = shutil.which("redis-server")
    return own or conda.install(_HOME, ["redis-server"], needs) / "redis-server"


@contextlib.contextmanager
def running_redis():
    """Gives its URL."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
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
