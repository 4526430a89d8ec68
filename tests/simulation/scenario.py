"""Turns a seed into a scenario: who runs, what is published, and what goes wrong when."""

import itertools
import random
from typing import NamedTuple

LONGEST_RETRY = 4
_LEASES = (5, 8, 30)  # Longer than any retry delay, which tells a renewal from a release.

STORAGE_FAULTS = ("throttled", "refused", "unanswered", "late", "slow", "high count")
BUS_FAULTS = ("bus throttled", "bus refused", "bus unanswered", "late triggers", "double triggers")
_PAUSES = ("pause", "suspend")


class Item(NamedTuple):
    name: str
    nature: str = "quick"
    """quick, slow, flaky, huge; or one that must end as a dead letter: broken, rejected, killer."""
    seconds: float = 0
    failures: int = 0


class Publish(NamedTuple):
    at: float
    publisher: str
    how: str
    """one by one, together, packed or unpacked."""
    items: tuple[Item, ...]
    gaps: tuple[float, ...]
    delay: int
    then: str
    """lives, dies or closes."""


class Fault(NamedTuple):
    at: float
    kind: str
    target: str | None
    """A publisher's or listener's name; None for all of them."""
    lasts: float
    """For a kill or a stop, the time until the restart."""
    rate: float
    steps: int
    """A kill lets its target pass this many more awaits."""


class ListenerPlan(NamedTuple):
    starts_at: float
    restarts: bool
    shards: int
    max_idle: float
    min_interval: float
    batch_size: int
    concurrency: int
    shutdown_timeout: float


class Scenario(NamedTuple):
    seed: int
    style: str
    """Of the handler: plain, serial, batch, or pipeline, which has an output."""
    lease: int
    max_attempts: int
    latency: float
    listeners: dict[str, ListenerPlan]
    publishers: dict[str, int]
    """Each one's shard count."""
    publishes: list[Publish]
    faults: list[Fault]

    @property
    def items(self):
        return [item for publish in self.publishes for item in publish.items]

    @property
    def is_peaceful(self):
        return not self.faults and all(item.nature != "killer" for item in self.items)

    @property
    def is_prompt(self):
        """Nothing stands between an item's due time and its handler."""
        quick = all(item.nature == "quick" for item in self.items)
        plans = self.listeners.values()
        brisk = all(plan.min_interval <= 1 and not plan.starts_at for plan in plans)
        return quick and brisk and self.latency <= 0.02 and not self.faults

    def patience(self, copies):
        """How long after the last fault and publish all the work must be done.

        `copies` pairs each item with how often it is stored, since a repeated put repeats its work.
        """
        comeback = 2 * self.lease + 5  # A lease runs out, and a watcher's next look finds it.
        crashes = sum(n for item, n in copies if item.nature == "killer") * (self.max_attempts + 4)
        work = sum(item.seconds * n for item, n in copies) * (self.max_attempts + 2)
        delay = max(publish.delay for publish in self.publishes)
        return 30 + delay + work + self.max_attempts * LONGEST_RETRY + (2 + crashes) * comeback

    def __str__(self):
        lines = [
            f"seed {self.seed}: {self.style} handler, lease {self.lease}, max_attempts "
            f"{self.max_attempts}, latency {self.latency}, publishers' shards {self.publishers}",
            *(f"{name}: {plan}" for name, plan in self.listeners.items()),
        ]
        return "\n".join(lines)


class _Theme(NamedTuple):
    """Odds that favour one kind of race, as choices to draw from. Even odds would find few."""

    listeners: tuple = (1, 1, 2, 2, 3)
    max_idles: tuple = (0, 0.1, 0.1, 1, 5)
    leases: tuple = _LEASES
    latencies: tuple = (0.002, 0.02, 0.02, 0.2)
    hows: tuple = ("alone", "alone", "stream", "together", "packed", "unpacked")
    delays: tuple = (0, 0, 0, 0, 0, 1, 1, 3, 20, 200)
    natures: tuple = ("slow", "slow", "flaky", "flaky", "broken", "rejected", "killer", "huge")
    quick_share: int = 6
    pauses: tuple = (2, 12, 30, 70, 300)
    faults: tuple = (
        *STORAGE_FAULTS,
        *BUS_FAULTS,
        *_PAUSES,
        *("kill", "kill", "kill", "stop", "drop link", "cut link"),
    )


_ANYTHING = _Theme()
_COVERS = _Theme(
    listeners=(1, 1, 2),
    max_idles=(0, 0.1),
    latencies=(0.002, 0.02),
    hows=("stream", "stream", "alone"),
    delays=(0, 0, 1),
    natures=(),
    faults=("drop link", "drop link", "cut link", "cut link", "stop", "bus throttled", "late"),
)
_CLOSE_CALLS = _Theme(
    max_idles=(0, 0.1),
    latencies=(0.2, 0.6),
    hows=("alone", "trickle", "trickle"),
    delays=(0, 0, 0, 1, 3),
    natures=("flaky",),
    faults=("slow", "slow", "late triggers", "double triggers", "cut link", "kill"),
)
_LOST_LEASES = _Theme(
    listeners=(2, 3),
    leases=(5, 5, 8),
    hows=("alone", "together", "packed", "unpacked"),
    delays=(0,),
    natures=("slow", "slow", "slow", "flaky", "killer", "huge"),
    quick_share=1,
    faults=(*_PAUSES, *_PAUSES, "unanswered", "unanswered", "refused", "late", "kill", "stop"),
)
_LONG_PAUSES = _Theme(
    max_idles=(0, 0.1),
    hows=("alone", "stream"),
    natures=(),
    pauses=(5, 100, 400, 400),
    faults=(*_PAUSES, *_PAUSES, "cut link"),
)
_THEMES = (_ANYTHING, _ANYTHING, _COVERS, _COVERS, _CLOSE_CALLS, _LOST_LEASES, _LONG_PAUSES)


def generate(seed):
    """Publishes and faults crowd around a few moments, since races need them close together."""
    rng = random.Random(seed)
    theme = rng.choice(_THEMES)
    usual_shards = rng.choice((1, 1, 1, 2, 3))
    mismatched = rng.random() < 0.2

    def shards():
        return rng.randint(1, 4) if mismatched else usual_shards

    listeners = {
        f"L{n}": _listener(rng, theme, shards(), restarts=n == 1 or rng.random() < 0.4)
        for n in range(1, 1 + rng.choice(theme.listeners))
    }
    publishers = {f"P{n}": shards() for n in range(1, 1 + rng.randint(1, 3))}
    # Each run has only some natures, so that none always hides another.
    natures = [nature for nature in theme.natures if rng.random() < 0.2]
    items = _items(rng, ["quick"] * theme.quick_share + natures)
    publishes, faults, moment = [], [], rng.choice((0, 8, 12, 12))
    for _ in range(rng.choice((1, 1, 2, 3))):
        for _ in range(rng.randint(1, 3)):
            publishes.append(_publish(rng, theme, _near(rng, moment), [*publishers], items))
        for _ in range(rng.choice((0, 1, 1, 2, 3, 4))):
            at = _near(rng, rng.choice(publishes[-2:]).at) - rng.choice((0, 0, 0.5, 2))
            faults.append(_fault(rng, theme, max(0, at), [*listeners], [*publishers]))
        moment += rng.uniform(2, 30)
    return Scenario(
        seed,
        style=rng.choice(("plain", "plain", "plain", "serial", "batch", "pipeline")),
        lease=rng.choice(theme.leases),
        max_attempts=rng.choice((1, 2, 3, 3, 5)),
        latency=rng.choice(theme.latencies),
        listeners=listeners,
        publishers=publishers,
        publishes=publishes,
        faults=faults,
    )


def _near(rng, moment):
    return round(moment + rng.uniform(0, rng.choice((0.05, 1, 3, 8))), 3)


def _listener(rng, theme, shards, restarts):
    return ListenerPlan(
        starts_at=rng.choice((0, 0, 0, round(rng.uniform(0, 16), 3))),
        restarts=restarts,
        shards=shards,
        max_idle=rng.choice(theme.max_idles),
        min_interval=rng.choice((0.025, 0.5, 1, 1, 1, 2, 2, 2)),  # Short ones make a seed dear.
        batch_size=rng.choice((1, 4, 32, 32)),
        concurrency=rng.choice((1, 2, 32)),
        shutdown_timeout=rng.choice((0, 2, 25)),
    )


def _items(rng, natures):
    for number in itertools.count(1):
        nature = rng.choice(natures)
        yield Item(
            f"{nature}{number}",
            nature,
            seconds=rng.choice((0.7, 3, 12) if nature == "slow" else (0, 0, 0.02)),
            failures=rng.randint(1, 2) if nature == "flaky" else 0,
        )
        if nature in ("killer", "huge") and rng.random() < 0.7:
            natures.remove(nature)


def _publish(rng, theme, at, publishers, items):
    how = rng.choice(theme.hows)
    if how == "stream":
        # It earns a long cover and then goes quiet, so that its last items lean on the cover.
        burst = [rng.uniform(0.3, 0.48) for _ in range(rng.choice((1, 3, 3, 7, 7)))]
        gaps = burst + [rng.uniform(0.4, 0.2 + len(burst) / 2) for _ in range(rng.randint(1, 2))]
    elif how == "trickle":
        gaps = [rng.uniform(0, 2) for _ in range(rng.randint(1, 5))]
    else:
        more = {"alone": 0, "packed": rng.choice((1, 4, 11, 40))}.get(how, rng.randint(1, 6))
        gaps = [0] * more
    return Publish(
        at,
        rng.choice(publishers),
        "one by one" if how in ("alone", "stream", "trickle") else how,
        tuple(itertools.islice(items, 1 + len(gaps))),
        (0, *gaps),
        delay=rng.choice(theme.delays),
        then=rng.choice(("lives", "lives", "lives", "dies", "closes")),
    )


def _fault(rng, theme, at, listeners, publishers):
    kind = rng.choice(theme.faults)
    if kind in BUS_FAULTS:
        targets = [None]
    elif kind in STORAGE_FAULTS:
        targets = [None, None, *listeners, *publishers]
    else:
        targets = listeners * 2 + (publishers if kind in ("kill", *_PAUSES) else [])
    longest = rng.choice(theme.pauses if kind in _PAUSES else (1, 3, 3, 12, 40))
    lasts, rate = round(rng.uniform(longest / 4, longest), 3), rng.choice((0.3, 0.7, 1))
    return Fault(round(at, 3), kind, rng.choice(targets), lasts, rate, rng.randint(0, 40))
