"""Handlers that publish while the bus is down run once, and what they publish is not stranded."""

from typing import ClassVar

from listener.uncovered import UncoveredPublishes
from pubsub.errors import NotAnnounced
from tests.simulation.faults import Fault, near
from tests.simulation.items.programs import ItemFamily
from tests.simulation.items.scenario import Theme, generate
from tests.simulation.items.tracker import INPUT, OUTPUT

_THEME = Theme(
    listeners=(2, 2, 3),
    max_idles=(0, 0.1, 1),
    hows=("alone", "together", "packed", "unpacked"),
    delays=(0, 3, 3),
    natures=("slow", "slow", "flaky"),
    nature_odds=0.5,
    quick_share=1,
    faults=("kill", "kill", "stop", "cut link", "bus unanswered"),
    styles=("publishing",),
)


def an_outage_fails_the_handler(patch):
    def fail(uncovered, future):
        future.cancel()
        raise NotAnnounced("no trigger got through")

    patch(UncoveredPublishes, "add", fail)


def the_input_is_settled_before_its_output_is_covered(patch):
    async def no_wait(uncovered):
        """The trigger is still sent, if the listener lives."""

    patch(UncoveredPublishes, "wait", no_wait)


class OutageFamily(ItemFamily):
    seeds = range(15)
    broken_rules: ClassVar = {
        an_outage_fails_the_handler: "repeated",
        the_input_is_settled_before_its_output_is_covered: "stranded",
    }

    def draw(self, rng):
        scenario = generate(rng, _THEME)
        # Only a trigger can tell L2 of what the others publish.
        listeners = {
            name: plan._replace(only=OUTPUT if name == "L2" else INPUT, restarts=True)
            for name, plan in scenario.listeners.items()
        }
        self._only_the_bus_fails = rng.random() < 0.5
        outage = Fault(
            near(rng, rng.choice(scenario.publishes).at),
            rng.choice(("bus refused", "bus refused", "bus throttled")),
            rng.choice((None, "L1")),
            lasts=rng.choice((8, 20, 66)),
        )
        others = [] if self._only_the_bus_fails else scenario.faults
        return scenario._replace(listeners=listeners, faults=[outage, *others])

    def must_run_once(self):
        return self._only_the_bus_fails


FAMILY = OutageFamily
