"""Reads the `WAKEQ` setting, and keeps the project's one listener."""

from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from listener.app import Listener
from wakeq.django.connections import close_old_connections


class Project:
    """Making one does no I/O, so a web server may fork afterwards."""

    def __init__(self) -> None:
        try:
            arguments = dict(getattr(settings, "WAKEQ", {}))
            self.imports = arguments.pop("imports", [])
            self.outbox_queues = dict(arguments.pop("outbox_queues", {}))
            if not isinstance(self.imports, list | tuple):
                raise TypeError("imports must be a list of modules' names")
            self.listener = Listener(**arguments)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"The WAKEQ setting is wrong: {error}") from None
        self.listener.middleware(close_old_connections)
        self.runs_tasks = False


_projects: list[Project] = []


def get_project() -> Project:
    if not _projects:
        _projects.append(Project())  # If two threads race, both use the first.
    return _projects[0]


def get_listener() -> Listener:
    """The listener that the worker runs. Declare your own handlers, schedules and hooks on it."""
    return get_project().listener


@receiver(setting_changed)
def _forget_project(setting: str, **details: Any) -> None:
    if setting in ("WAKEQ", "TASKS"):
        _projects.clear()
