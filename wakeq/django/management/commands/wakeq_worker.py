"""`manage.py wakeq_worker`: `wakeq run`, on the project's listener."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from triggers.errors import WakeqError
from wakeq.cli.run import run
from wakeq.cli.shared import LogLevel
from wakeq.django.handlers import QUEUES_VARIABLE, get_worker
from wakeq.django.management.commands.wakeq import share_import_path


class Command(BaseCommand):
    help = "Run tasks until interrupted. SIGINT or SIGTERM lets running ones finish."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--queue", action="append", help="Run only this queue's tasks; repeat for more.")
        add("--processes", type=_within(1, 256), help="Run this many; restart one that dies.")
        add("--reload", action="store_true", help="Restart when a Python file here changes.")
        add("--until-empty", action="store_true", help="Exit once nothing is ready or running.")
        add("--port", type=_within(0, 65_535), help="Serve /health and /metrics here.")
        add("--host", default="127.0.0.1", help="The address for --port.")
        add("--log-level", type=LogLevel, choices=list(LogLevel), help="The least to log.")

    def handle(self, *args: Any, **options: Any) -> None:
        if options["reload"] and options["until_empty"]:
            raise CommandError("Give --reload or --until-empty, not both")
        if options["queue"]:
            os.environ[QUEUES_VARIABLE] = ",".join(options["queue"])
        if options["processes"] or options["reload"]:
            share_import_path()
        names = ("processes", "reload", "until_empty", "port", "host", "log_level")
        try:
            get_worker()  # A wrong --queue is then one line, and not a failed import.
            run("wakeq.django.worker:app", **{name: options[name] for name in names})
        except WakeqError as error:
            raise CommandError(error) from error


def _within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise ArgumentTypeError(f"give a number from {least} to {most:,}")
        return int(text)

    return number
