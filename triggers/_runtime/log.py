"""wakeq's loggers, which never raise, and which only a level or a filter silences."""

import contextlib
import logging
import sys
import traceback
from typing import Any


class _SafeLogger(logging.LoggerAdapter[logging.Logger]):
    """A user's log filter may raise, and that must not undo the work that is being reported."""

    def isEnabledFor(self, level: int) -> bool:
        # By default `dictConfig` and `fileConfig` disable every logger that they do not name. That
        # would hide even dead letters, and it can happen at any time, so it is undone here.
        self.logger.disabled = False
        return self.logger.isEnabledFor(level)

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        try:
            if self.isEnabledFor(level):
                self.logger.log(level, msg, *args, stacklevel=2, **options)
        except (Exception, SystemExit):
            with contextlib.suppress(Exception):
                print(f"wakeq could not log {msg!r}:\n{traceback.format_exc()}", file=sys.stderr)


def get_logger(name: str) -> logging.LoggerAdapter[logging.Logger]:
    return _SafeLogger(logging.getLogger(name))
