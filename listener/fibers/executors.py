"""Executors, which decide how a fiber's batch runs."""

from collections.abc import Callable

from triggers._runtime.log import get_logger

log = get_logger("wakeq.fibers")


class Executor:
    """What happens around a batch, and when one of its tasks fails. Fibers may share one."""

    def before_batch(self) -> None:
        """Called on the thread that runs the tasks. Must not raise."""

    def after_batch(self) -> None:
        """Called however the batch ended. Must not raise."""

    def task_failed(self, error: BaseException) -> None:
        """Return to go on with the batch; raise to end it. The remaining tasks stay queued."""
        raise error


class PlainExecutor(Executor):
    """Lets a task's exception propagate to whatever runs the fiber. Later tasks still run."""


class FailSafeExecutor(Executor):
    """Logs a task's exception, or gives it to `on_error`, and runs the rest. The default."""

    def __init__(self, on_error: Callable[[BaseException], object] | None = None) -> None:
        self._on_error = on_error

    def task_failed(self, error: BaseException) -> None:
        if self._on_error is None:
            log.error("A fiber's task failed", exc_info=error)
        else:
            _call_and_log("on_error", self._on_error, error)


FAIL_SAFE = FailSafeExecutor()


class BeforeAfterExecutor(Executor):
    """Wraps `executor` with two callbacks around each batch. `after` runs even on failure."""

    def __init__(
        self,
        before: Callable[[], object],
        after: Callable[[], object],
        executor: Executor = FAIL_SAFE,
    ) -> None:
        self._before, self._after, self._inner = before, after, executor

    def before_batch(self) -> None:
        _call_and_log("before", self._before)
        self._inner.before_batch()

    def after_batch(self) -> None:
        self._inner.after_batch()
        _call_and_log("after", self._after)

    def task_failed(self, error: BaseException) -> None:
        self._inner.task_failed(error)


def _call_and_log(name: str, callback: Callable[..., object], *args: object) -> None:
    # A broken callback must not keep the tasks from running.
    try:
        callback(*args)
    except Exception:
        log.exception("A fiber executor's %s callback failed", name)
