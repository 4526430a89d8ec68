"""Fibers: queues of tasks that run one at a time, in order, so their state needs no lock.

- `fiber` is what all fibers share, and `kinds` has one class for each place where tasks can run.
- `executors` decide what happens around a batch of tasks, and when one fails.
- `clocks` has the alarms behind timers and pauses.
"""

from listener.fibers.executors import BeforeAfterExecutor, Executor, FailSafeExecutor, PlainExecutor
from listener.fibers.fiber import Action, Fiber, FiberClosed, FiberFull, Timer
from listener.fibers.kinds import LoopFiber, PoolFiber, StubFiber, ThreadFiber
from triggers._runtime.pool import ThreadPool

__all__ = [
    "Action",
    "BeforeAfterExecutor",
    "Executor",
    "FailSafeExecutor",
    "Fiber",
    "FiberClosed",
    "FiberFull",
    "LoopFiber",
    "PlainExecutor",
    "PoolFiber",
    "StubFiber",
    "ThreadFiber",
    "ThreadPool",
    "Timer",
]
