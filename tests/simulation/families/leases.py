"""Lost answers, long handlers beside short ones, and deferrals: none makes a sound item dead."""

from typing import ClassVar

from listener.leased_message import LeasedMessage
from listener.rules import outcome
from tests.simulation.faults import PAUSES, Fault
from tests.simulation.items.programs import ItemFamily
from tests.simulation.items.scenario import Item, Publish, Theme, generate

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


def one_crash_as_the_sole_suspect_is_enough(patch):
    patch(outcome, "_MOST_BLAMES", 1)


def company_goes_unnoted(patch):
    async def stay_alone(message):
        """The message goes on saying that it runs alone."""

    patch(LeasedMessage, "note_company", stay_alone)


def a_deferral_costs_an_attempt(patch):
    divide = outcome.divide

    def as_failure(one):
        is_deferral = isinstance(one, outcome.Deferral)
        return outcome.Failure("deferred", after=one.after) if is_deferral else one

    def divide_as_failures(pack, outcomes, *args):
        return divide(pack, {index: as_failure(one) for index, one in outcomes.items()}, *args)

    patch(outcome, "divide", divide_as_failures)


def _with_a_killer_beside_a_suspect(scenario, rng):
    """A killer arrives while a sound item runs alone, as a suspect on its last attempt."""

    def publish(at, item):
        return Publish(at, "P1", "one by one", (item,), (0,), delay=0, then="lives")

    killer_at = 2 * scenario.lease + rng.uniform(12, 16)
    return scenario._replace(
        max_attempts=3,
        listeners={"L1": scenario.listeners["L1"]._replace(starts_at=0, concurrency=32)},
        publishes=[
            publish(0, Item("long1", "long", 25)),
            publish(killer_at, Item("killer2", "killer")),
        ],
        faults=[Fault(at, "kill", "L1", 0.5) for at in (3, scenario.lease + 7)],
    )


class LeasesFamily(ItemFamily):
    seeds = range(25)
    broken_rules: ClassVar = {
        a_message_that_comes_back_is_not_recognised: "repeated",
        every_suspect_is_blamed: "wrongly dead",
        one_crash_as_the_sole_suspect_is_enough: "wrongly dead",
        company_goes_unnoted: "wrongly dead",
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
        # One kill makes no suspect, so these come about as often as the messages come back.
        gap = scenario.lease + rng.uniform(1, 4)
        kills = [
            Fault(round(first + 1 + n * gap, 3), "kill", name, 0.5, steps=rng.randint(0, 40))
            for n in range(rng.choice((0, 0, 2, 4, 6)))
            for name in scenario.listeners
        ]
        faults = [*scenario.faults, *kills, lost_answers._replace(only=only)]
        scenario = scenario._replace(faults=faults)
        return _with_a_killer_beside_a_suspect(scenario, rng) if rng.random() < 0.2 else scenario

    def must_run_once(self):
        """A lone listener knows each message that it lost, when it comes back."""
        return self._only_renewals_fail


FAMILY = LeasesFamily
