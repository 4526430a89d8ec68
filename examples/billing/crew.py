"""Runs the stages as processes and restarts any that is killed, as a container host would."""

import ctypes
import multiprocessing
import threading
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawValue
from typing import Self

from examples.billing import worker
from wakeq import Listener, State


class StageFailed(Exception):
    pass


class Gauge(ctypes.Structure):
    """Shared memory in which a stage shows how it is doing."""

    _fields_ = (("requests", ctypes.c_int64), ("asleep", ctypes.c_bool))


class Stage:
    def __init__(self, name: str) -> None:
        self.name, self.gauge = name, RawValue(Gauge)

    def start(self) -> None:
        self.gauge.asleep = False
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_serve, args=(self.name, self.gauge))
        process.start()
        self.process: BaseProcess = process


class Crew:
    def __init__(self, processors: int) -> None:
        names = ["initiator", *["processor"] * processors, "controller"]
        self.stages = [Stage(name) for name in names]

    def __enter__(self) -> Self:
        for stage in self.stages:
            stage.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for stage in self.stages:
            stage.process.terminate()
        for stage in self.stages:
            stage.process.join()

    def revive(self) -> None:
        for stage in self.stages:
            if (code := stage.process.exitcode) is not None:
                if code > 0:
                    raise StageFailed(f"the {stage.name} stopped with the error above")
                stage.start()

    @property
    def asleep(self) -> bool:
        return all(stage.gauge.asleep for stage in self.stages)

    @property
    def requests(self) -> int:
        return sum(stage.gauge.requests for stage in self.stages)

    @property
    def queues(self) -> int:
        """How many queues the processes would poll, between them."""
        return sum(len(getattr(worker, stage.name).queues) for stage in self.stages)


def _serve(name: str, gauge: Gauge) -> None:
    app: Listener = getattr(worker, name)
    parent, earlier_requests = multiprocessing.parent_process(), gauge.requests

    @app.on_startup
    def start_gauge() -> None:
        publisher = app.publisher  # Its count takes in every request of this listener.

        def keep_gauge() -> None:
            while parent and parent.is_alive():
                parent.join(0.1)
                gauge.requests = earlier_requests + publisher.requests
                states = [queue.query_state() for queue in app.queues]
                gauge.asleep = all(s.state is State.ASLEEP and s.link == "up" for s in states)
            app.stop()

        threading.Thread(target=keep_gauge, daemon=True).start()

    app.run()
