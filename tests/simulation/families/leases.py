"""Lost answers, long handlers beside short ones, and deferrals: none makes a sound item dead."""

from typing import ClassVar

from listener.consumer import LeasedMessage
from listener.rules import outcome
from tests.simulation.faults import PAUSES, Fault
from tests.simulation.items.programs import ItemFamily
from tests.simulation.items.scenario import Theme, generate

_LOST_RENEWALS = Theme(
    listeners=(1,),
    leases=(5, 5, 8),
    hows=("alone", "together", "packed", "unpacked"),
    delays=(0,),
    natures=("long", "long", "slow", "deferring"),
    nature_odds=0.6,
    quick_share=3,
)
_CRASHES = _LOST_RENEWALS._replace(
    listeners=(1, 2, 3),
    natures=("long", "slow", "deferring", "flaky", "killer"),
    faults=("kill", "kill", "kill", "stop", "unanswered", "late", *PAUSES),
    pauses=(12, 30),
)


def a_message_that_comes_back_is_not_recognised(patch):
    patch(LeasedMessage, "rejoin", lambda *args: False)


def every_suspect_is_blamed(patch):
    triage = outcome.triage

    def blame(*args):
        action = triage(*args)
        return outcome.Action.DEAD if action is outcome.Action.RUN_AS_SUSPECT else action

    patch(outcome, "triage", blame)


def a_deferral_costs_an_attempt(patch):
    divide = outcome.divide

    def as_failure(one):
        is_deferral = isinstance(one, outcome.Deferral)
        return outcome.Failure("deferred", after=one.after) if is_deferral else one

    def divide_as_failures(pack, outcomes, *args):
        return divide(pack, {index: as_failure(one) for index, one in outcomes.items()}, *args)

    patch(outcome, "divide", divide_as_failures)


class LeasesFamily(ItemFamily):
    seeds = range(25)
    broken_rules: ClassVar = {
        a_message_that_comes_back_is_not_recognised: "repeated",
        every_suspect_is_blamed: "wrongly dead",
        a_deferral_costs_an_attempt: "wrongly dead",
    }

    def draw(self, rng):
        self._only_renewals_fail = rng.random() < 0.4
        scenario = generate(rng, _LOST_RENEWALS if self._only_renewals_fail else _CRASHES)
        first = min(publish.at for publish in scenario.publishes)
        lost_answers = Fault(
            first, "unanswered", None, rng.choice((20, 60)), rng.choice((0.1, 0.3))
        )
        if self._only_renewals_fail:
            return scenario._replace(faults=[lost_answers._replace(only="update")])
        only = rng.choice(("update", "update", "lease", "delete", "put", ""))
        return scenario._replace(faults=[*scenario.faults, lost_answers._replace(only=only)])

    def must_run_once(self):
        """A lone listener knows each message that it lost, when it comes back."""
        return self._only_renewals_fail


FAMILY = LeasesFamily
