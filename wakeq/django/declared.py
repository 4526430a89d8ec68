"""Finds tasks by name among those that the project declares. No name is ever imported."""

import importlib
import sys
from typing import Any, TypeAlias

from django.conf import settings
from django.tasks import Task
from django.utils.module_loading import autodiscover_modules

from wakeq.django.project import get_project

AnyTask: TypeAlias = "Task[..., Any]"

declared: dict[str, AnyTask] = {}
"""The tasks that were declared for a wakeq backend."""


def declare(task: AnyTask) -> None:
    known = declared.get(task.module_path)
    if not known or known.func is not task.func:  # Otherwise it is only a copy from `using`.
        declared[task.module_path] = task


def find_task(path: str) -> "AnyTask | None":
    if task := declared.get(path):
        return task
    # One that was declared for another backend comes here by `using(backend=...)`.
    module, _, name = path.rpartition(".")
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if issubclass(type(found), Task) else None


def import_tasks() -> None:
    """Import each application's `tasks`, the URLs with their views, and the setting's `imports`."""
    autodiscover_modules("tasks")
    for module in filter(None, [getattr(settings, "ROOT_URLCONF", None), *get_project().imports]):
        importlib.import_module(module)
