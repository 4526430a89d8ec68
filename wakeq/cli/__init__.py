"""The `wakeq` command.

Each command imports what it needs when it runs, so that `wakeq --help` waits for none of it.
"""

from wakeq.cli.commands import main

__all__ = ["main"]
