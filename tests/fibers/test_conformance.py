"""What every kind of fiber does."""

import math
import threading
from datetime import timedelta

import pytest

from listener.fibers import (
    BeforeAfterExecutor,
    FailSafeExecutor,
    FiberClosed,
    FiberFull,
    PlainExecutor,
)


def fail():
    raise KeyError("boom")


def test_tasks_run_in_order_across_batches(rig):
    fiber, ran = rig.make(), []
    fiber.pause()
    for number in range(3000):
        fiber.enqueue(ran.append, number)
    fiber.resume()
    rig.drain(fiber)
    assert ran == list(range(3000))


def test_a_task_enqueued_by_a_task_runs_after_it_without_recursion(rig):
    fiber, ran = rig.make(), []

    def step(number):
        if number < 1500:
            fiber.enqueue(step, number + 1)
        ran.append(number)

    fiber.enqueue(step, 0)
    rig.until(lambda: len(ran) == 1501)
    assert ran == list(range(1501))


def test_a_pause_lets_the_running_task_finish_and_holds_the_rest(rig):
    fiber, ran = rig.make(), []
    fiber.enqueue(lambda: (fiber.pause(), ran.append("finished")))
    fiber.enqueue(ran.append, "held")
    rig.until(lambda: ran)
    rig.elapse(0.005)
    assert (ran, fiber.paused, fiber.queued) == (["finished"], True, 1)
    fiber.resume(ran.append, "first")
    rig.drain(fiber)
    assert ran == ["finished", "first", "held"]


def test_a_resume_that_overtakes_the_pausing_task_still_goes_first(rig):
    fiber, ran = rig.make(), []

    def load():
        fiber.enqueue(ran.append, "queued")
        fiber.pause()
        fiber.resume(ran.append, "first")
        ran.append("load")

    fiber.enqueue(load)
    rig.until(lambda: len(ran) == 3)
    assert ran == ["load", "first", "queued"]


def test_a_pause_ends_at_its_timeout(rig):
    fiber = rig.make()
    fiber.pause(timedelta(milliseconds=5))
    rig.drain(fiber)
    assert not fiber.paused


def test_an_earlier_pauses_timeout_does_not_end_a_later_pause(rig):
    fiber = rig.make()
    fiber.pause(0.005)
    fiber.pause()
    rig.elapse(0.01)
    assert fiber.paused


def test_timers_run_once_each_in_order_of_their_time(rig):
    fiber, ran = rig.make(), []
    fiber.schedule(3600, ran.append, "far")
    fiber.schedule(0.001, ran.append, "soon")
    later = fiber.schedule(0.005, ran.append, "later")
    rig.elapse(0.02)
    rig.drain(fiber)
    assert (ran, later.cancel()) == (["soon", "later"], False)


def test_a_repeating_timer_runs_until_it_is_cancelled(rig):
    fiber, ticks = rig.make(), []

    def tick():
        ticks.append(len(ticks) == 2 and timer.cancel())

    fiber.pause()
    timer = fiber.schedule(0, tick, every=0.001)
    fiber.resume()
    rig.until(lambda: len(ticks) >= 3)
    rig.elapse(0.005)
    assert ticks == [False, False, True]


def test_ticks_do_not_pile_up_and_a_queued_one_can_be_cancelled(rig):
    fiber, ran = rig.make(), []
    fiber.pause()
    timer = fiber.schedule(0, ran.append, "tick", every=0.001)
    rig.elapse(0.01)
    assert fiber.queued == 1
    assert (timer.cancel(), timer.cancel()) == (True, False)
    fiber.resume()
    rig.drain(fiber)
    assert ran == []


def test_closing_runs_the_queue_cancels_timers_and_refuses_more(rig):
    fiber, ran = rig.make(), []
    fiber.pause()
    fiber.enqueue(ran.append, "queued")
    timer = fiber.schedule(0, ran.append, "timer")
    assert fiber.close(30) and fiber.close() and fiber.closed
    assert (ran, timer.cancel()) == (["queued"], False)
    for refused in (fiber.enqueue, fiber.resume, lambda fn: fiber.schedule(0, fn)):
        with pytest.raises(FiberClosed):
            refused(print)


def test_a_task_can_close_its_own_fiber(rig):
    fiber, ran = rig.make(), []
    fiber.pause()
    fiber.enqueue(lambda: ran.append(fiber.close()))
    fiber.enqueue(ran.append, "queued")
    fiber.resume()
    rig.until(lambda: len(ran) == 2)
    assert ran == [False, "queued"]


def test_a_full_fiber_refuses_a_task_but_can_still_be_resumed(rig):
    fiber, ran = rig.make(max_queued=2), []
    fiber.pause()
    fiber.enqueue(ran.append, 1)
    fiber.enqueue(ran.append, 2)
    with pytest.raises(FiberFull, match="max_queued is 2"):
        fiber.enqueue(ran.append, 3)
    fiber.resume(ran.append, 0)
    rig.until(lambda: len(ran) == 3)
    rig.drain(fiber)
    assert ran == [0, 1, 2]


def test_by_default_a_failure_is_logged_and_the_rest_run(rig, caplog):
    fiber = rig.make()
    fiber.enqueue(fail)
    rig.drain(fiber)
    assert "boom" in caplog.text


def test_broken_callbacks_stop_no_task(rig, caplog):
    executor = BeforeAfterExecutor(fail, fail, FailSafeExecutor(lambda error: fail()))
    fiber = rig.make(executor=executor)
    fiber.enqueue(fail)
    rig.drain(fiber)
    assert "on_error callback failed" in caplog.text


def test_a_plain_executor_lets_the_error_out_and_is_not_left_stuck(rig):
    fiber, ran = rig.make(executor=PlainExecutor()), []
    fiber.pause()
    fiber.enqueue(fail)
    fiber.enqueue(ran.append, "next")
    fiber.resume()
    rig.until(lambda: ran and rig.escaped)
    assert isinstance(rig.escaped.pop(), KeyError)


def test_before_and_after_surround_a_batch_on_its_thread_even_if_it_fails(rig):
    ran, threads = [], set()

    def note(word):
        threads.add(threading.get_ident())
        ran.append(word)

    executor = BeforeAfterExecutor(lambda: note("before"), lambda: note("after"), PlainExecutor())
    fiber = rig.make(executor=executor)
    fiber.pause()
    fiber.enqueue(note, "task")
    fiber.enqueue(fail)
    fiber.resume()
    rig.until(lambda: rig.escaped)
    rig.escaped.clear()
    assert (ran, len(threads)) == (["before", "task", "after"], 1)


def test_an_action_is_released_even_if_it_raised(rig):
    ran = []

    class Reusable:
        execute = staticmethod(fail)

        def release(self):
            ran.append("released")

    fiber = rig.make(executor=FailSafeExecutor(lambda error: ran.append(type(error))))
    fiber.enqueue(Reusable())
    rig.drain(fiber)
    assert ran == ["released", KeyError]


def test_bad_arguments_are_refused_at_the_call(rig):
    fiber = rig.make()
    for call, advice in [
        (lambda: fiber.enqueue(None), "a task is a callable"),
        (lambda: fiber.resume("text"), "a task is a callable"),
        (lambda: fiber.schedule(print, 1), "delay must be seconds"),
        (lambda: fiber.schedule(1, 1), "then a callable"),
        (lambda: fiber.schedule(math.nan, print), "delay must be finite"),
        (lambda: fiber.schedule(1, print, every=0), "every must be"),
        (lambda: fiber.pause(-1), "timeout must be"),
        (lambda: rig.make(max_queued=0), "max_queued must be"),
        (lambda: rig.make(executor=PlainExecutor), "executor must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=advice):
            call()
    rig.drain(fiber)
