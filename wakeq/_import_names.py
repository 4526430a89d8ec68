"""Notices when another module has taken one of wakeq's import names, which are common words."""

import os
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec

_HOME = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


class NameTaken(ImportError):
    """`listener`, `pubsub` or `triggers` is not wakeq's."""


def check_import_names(folders: Sequence[str] = ()) -> None:
    """Raises `NameTaken`. `folders` are about to be put first on Python's path."""
    for name in ("listener", "pubsub", "triggers"):
        ours = os.path.join(_HOME, name, "__init__.py")
        for found in (PathFinder.find_spec(name, folders), find_spec(name)):
            if found and found.origin and os.path.realpath(found.origin) != ours:
                raise NameTaken(
                    f"{found.origin} hides wakeq's package {name!r}: rename it, or if it is "
                    "another library's, give wakeq a virtual environment of its own"
                )
    # Installed beside wakeq, PyPubSub writes over pubsub/__init__.py.
    if os.path.exists(os.path.join(_HOME, "pubsub", "pub.py")):
        raise NameTaken(
            "PyPubSub and wakeq both install the package 'pubsub', and cannot share a virtual "
            "environment: uninstall both, then install wakeq again"
        )
