"""Installs and runs Azurite, Microsoft's emulator of Azure Storage. As a script, only installs."""

import re
import subprocess
import tempfile
from pathlib import Path

from pubsub.stores.azure.account import EMULATOR_ACCOUNT, EMULATOR_KEY
from tests.support import tools

VERSION = "3.35.0"  # The last to run on Node 20.

_PRELOAD = Path(__file__).with_name("azurite_preload.js")
_LISTENING = re.compile(r"Azurite (\w+) service is successfully listening at \S+:(\d+)")
_SERVICES = ("blob", "queue", "table")


def install():
    """Give the path of Azurite's main script, installing it on first need."""
    packages = tools.install_from_npm(tools.FOLDER / f"azurite-{VERSION}", [f"azurite@{VERSION}"])
    return packages / "azurite/dist/src/azurite.js"


def connection_string(queue_port, blob_port, table_port):
    return (
        f"DefaultEndpointsProtocol=http;AccountName={EMULATOR_ACCOUNT};AccountKey={EMULATOR_KEY};"
        f"QueueEndpoint=http://127.0.0.1:{queue_port}/{EMULATOR_ACCOUNT};"
        f"BlobEndpoint=http://127.0.0.1:{blob_port}/{EMULATOR_ACCOUNT};"
        f"TableEndpoint=http://127.0.0.1:{table_port}/{EMULATOR_ACCOUNT}"
    )


class Azurite:
    """An empty account in memory, on free ports of 127.0.0.1.

    Like an account, it refuses API versions that it does not know, unless `any_api_version`.
    """

    def __init__(self, any_api_version=False):
        self._flags = ["--skipApiVersionCheck"] if any_api_version else []

    def __enter__(self):
        command = ["node", "-r", _PRELOAD, install(), "--disableTelemetry", "--silent"]
        command += ["--inMemoryPersistence", *self._flags]
        for service in _SERVICES:
            command += [f"--{service}Host", "127.0.0.1", f"--{service}Port", "0"]
        self._folder = tempfile.TemporaryDirectory(prefix="azurite-")
        self.process = subprocess.Popen(
            command,
            cwd=self._folder.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C must not end it before its users have shut down.
        )
        try:
            ports = self._read_ports()
        except BaseException:
            self.__exit__()
            raise
        self.ports = ports["queue"], ports["blob"], ports["table"]
        self.queue_port, self.blob_port, self.table_port = self.ports
        self.connection_string = connection_string(*self.ports)
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.communicate()
        self._folder.cleanup()

    def _read_ports(self):
        ports, output = {}, ""
        for line in self.process.stdout:
            output += line
            if found := _LISTENING.search(line):
                ports[found[1].lower()] = int(found[2])
            if len(ports) == len(_SERVICES):
                return ports
        raise RuntimeError(f"Azurite did not start:\n{output}")


if __name__ == "__main__":
    install()
