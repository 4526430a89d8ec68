"""Installs Azure's npm clients for queues and Service Bus. As a script, does only that."""

from tests.support import tools

PACKAGES = {"@azure/storage-queue": "12.27.0", "@azure/service-bus": "7.9.5"}  # Run on Node 20.


def install():
    """Give the folder that holds the packages, installing them on first need."""
    home = tools.FOLDER / "-".join(["node-clients", *PACKAGES.values()])
    return tools.install_from_npm(home, [f"{name}@{version}" for name, version in PACKAGES.items()])


if __name__ == "__main__":
    install()
