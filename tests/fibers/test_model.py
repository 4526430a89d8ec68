"""Any sequence of operations on a fiber does what a plain list would."""

import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from listener.fibers import FiberClosed, FiberFull, StubFiber

BOUND = 4
PAUSE = "the pause's timeout"
times = st.integers(0, 4)


class FiberAgainstList(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.fiber, self.ran, self.handles = StubFiber(max_queued=BOUND), [], {}
        self.names = itertools.count()
        self.queue, self.expected = [], []
        self.alarms = {}  # In the order set, which breaks ties.
        self.timers = {}  # The live ones: (first due, interval).
        self.now, self.paused, self.closed = 0, False, False

    def record(self, name):
        self.ran.append((name, self.fiber.now))

    def run_model(self):
        while self.queue and not self.paused:
            name = self.queue.pop(0)
            if name in self.handles:
                if name not in self.timers:
                    continue
                due, every = self.timers[name]
                if every:
                    self.alarms[name] = self.now + every - (self.now - due) % every
                else:
                    del self.timers[name]
            self.expected.append((name, self.now))

    @rule()
    def enqueue(self):
        name = next(self.names)
        if self.closed or len(self.queue) >= BOUND:
            with pytest.raises(FiberClosed if self.closed else FiberFull):
                self.fiber.enqueue(self.record, name)
        else:
            self.fiber.enqueue(self.record, name)
            self.queue.append(name)

    @precondition(lambda self: not self.closed)
    @rule(delay=times, every=st.none() | st.integers(1, 3))
    def schedule(self, delay, every):
        name = next(self.names)
        self.handles[name] = self.fiber.schedule(delay, self.record, name, every=every)
        self.alarms[name] = self.now + delay
        self.timers[name] = self.now + delay, every

    @precondition(lambda self: self.handles)
    @rule(data=st.data())
    def cancel(self, data):
        name = data.draw(st.sampled_from(list(self.handles)))
        self.alarms.pop(name, None)
        assert self.handles[name].cancel() == bool(self.timers.pop(name, None))

    @rule(timeout=st.none() | times)
    def pause(self, timeout):
        self.fiber.pause(timeout)
        self.paused = not self.closed
        self.alarms.pop(PAUSE, None)
        if self.paused and timeout is not None:
            self.alarms[PAUSE] = self.now + timeout

    @rule(with_first=st.booleans())
    def resume(self, with_first):
        if with_first and not self.closed:
            self.queue.insert(0, next(self.names))
            self.fiber.resume(self.record, self.queue[0])
        else:
            self.fiber.resume()
        self.paused = False
        self.alarms.pop(PAUSE, None)

    @rule(duration=times)
    def advance(self, duration):
        self.fiber.advance(duration)
        end = self.now + duration
        self.run_model()
        while self.alarms and min(self.alarms.values()) <= end:
            name = min(self.alarms, key=self.alarms.get)
            self.now = self.alarms.pop(name)
            if name == PAUSE:
                self.paused = False
            else:
                self.queue.append(name)
            self.run_model()
        self.now = end

    @precondition(lambda self: len(self.handles) > 1)
    @rule()
    def close(self):
        assert self.fiber.close()
        self.closed, self.paused, self.alarms, self.timers = True, False, {}, {}
        self.run_model()

    @invariant()
    def agrees(self):
        assert self.ran == self.expected
        assert (self.fiber.queued, self.fiber.paused) == (len(self.queue), self.paused)


TestFiberAgainstList = FiberAgainstList.TestCase
TestFiberAgainstList.settings = settings(
    max_examples=100, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
