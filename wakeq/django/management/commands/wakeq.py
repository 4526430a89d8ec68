"""`manage.py wakeq ...`: any `wakeq` command, with the project's settings."""

import os
import sys
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from wakeq.cli import main
from wakeq.django.project import get_listener


class Command(BaseCommand):
    help = "Run a wakeq command, such as `top wakeq.django.worker:app`, with these settings."

    def run_from_argv(self, argv: list[str]) -> None:
        # Commands that take a queue's name load no app, so they read only the environment.
        arguments: dict[str, object] = {**get_listener().describe().arguments}
        if isinstance(records := arguments.get("records"), bool):
            arguments["records"] = "" if records else "none"
        for name in "storage", "bus", "topic", "records":
            if isinstance(value := arguments.get(name), str | os.PathLike):
                os.environ[f"WAKEQ_{name.upper()}"] = os.fspath(value)
        share_import_path()
        sys.argv = argv[1:]
        main()

    def handle(self, *args: Any, **options: Any) -> None:
        raise CommandError("This command runs only from the command line")


def share_import_path() -> None:
    """Child processes do not start from manage.py, so they would not find the project."""
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
