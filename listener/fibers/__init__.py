"""Fibers: queues of tasks that run one at a time, in order, so their state needs no lock."""

from listener.fibers.actions import Action
from listener.fibers.errors import FiberClosed, FiberFull
from listener.fibers.executors import BeforeAfterExecutor, Executor, FailSafeExecutor, PlainExecutor
from listener.fibers.fiber import Fiber, Timer
from listener.fibers.loop import LoopFiber
from listener.fibers.stub import StubFiber
from listener.fibers.threads import PoolFiber, ThreadFiber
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
