"""Carries requests between processes and services, slowly and unreliably."""

from triggers.errors import Throttled, Unavailable, WakeqError
from triggers.events import MAX_COVER


class Network:
    def __init__(self, loop, rng, note):
        self.loop, self.rng, self.note = loop, rng, note
        self.latency = 0.02
        self.faults = []
        """Those that are in force."""

    def strikes(self, kind, process, what=""):
        return any(
            fault.kind == kind
            and fault.target in (None, process.name)
            and what.startswith(fault.only)
            and self.rng.random() < fault.rate
            for fault in self.faults
        )

    def lag(self, slow=False):
        return self.rng.uniform(0, 4) if slow else self.latency * self.rng.uniform(0.1, 1)

    async def request(self, process, what, effect, service=""):
        """`effect` happens at one instant between the request and its answer, or not at all."""
        answer = self.loop.create_future()

        def strikes(kind):
            return self.faults and self.strikes(service + kind, process, what)

        def arrive():
            if not process.alive and self.rng.random() < 0.5:
                return  # It had not left the process yet.
            if strikes("throttled"):
                outcome = Throttled("busy")
            elif strikes("refused"):
                outcome = Unavailable("failed, with no effect")
            elif strikes("late"):
                outcome = Unavailable("timed out, and will take effect later")
                self.loop.outside(self.rng.uniform(0, MAX_COVER), take_effect, " (late)")
            else:
                outcome = take_effect()
                if strikes("unanswered"):
                    outcome = Unavailable("took effect, but the answer was lost")
            if isinstance(outcome, Unavailable):
                self.note(process, f"{what}: {outcome}")
            self.loop.outside(self.lag(strikes("slow")), reply, outcome)

        def take_effect(remark=""):
            try:
                outcome, summary = effect()
            except WakeqError as error:
                outcome, summary = error, type(error).__name__
            self.note(process, f"{what}{remark}: {summary}")
            return outcome

        def reply(outcome):
            if not answer.done():
                answer.set_result(outcome)

        self.loop.outside(self.lag(strikes("slow")), arrive)
        if isinstance(outcome := await answer, WakeqError):
            raise outcome
        return outcome
