"""Turns a seed into a scenario: who runs, what is published, and what goes wrong when."""

import itertools
from typing import NamedTuple

from tests.simulation.faults import ALL_FAULTS, Fault, near, random_fault

LONGEST_RETRY = 4
_LEASES = (5, 8, 30)  # No retry or deferral is this long, which tells a renewal from a release.
_SECONDS = {"slow": (0.7, 3, 12), "long": (15, 25, 45)}


class Item(NamedTuple):
    name: str
    nature: str = "quick"
    """quick, slow, long, flaky, deferring, huge; or, of a dead letter: broken, rejected, killer."""
    seconds: float = 0
    failures: int = 0
    deferrals: tuple[int, ...] = ()
    """The seconds for which each of its first runs puts it off."""
    retry_after: int | None = None
    """The wait that it asks for after a failure."""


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


class ListenerPlan(NamedTuple):
    starts_at: float
    restarts: bool
    shards: int
    max_idle: float
    min_interval: float
    batch_size: int
    concurrency: int
    shutdown_timeout: float
    only: str | None = None
    """The one queue that it handles; None for all."""


class Scenario(NamedTuple):
    style: str
    """Of the handler: plain, serial or batch; or pipeline or publishing, which have outputs."""
    lease: int
    max_attempts: int
    latency: float
    listeners: dict[str, ListenerPlan]
    publishers: dict[str, int]
    """Each one's shard count."""
    publishes: list[Publish]
    faults: list[Fault]
    format: str = "wakeq"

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

    def timeout(self, copies):
        """How long after the last fault and publish all the work must be done.

        `copies` pairs each item with how often it is stored, since a repeated put repeats its work.
        """
        comeback = 2 * self.lease + 5  # A lease runs out, and a watcher's next look finds it.
        crashes = sum(n for item, n in copies if item.nature == "killer") * (self.max_attempts + 4)
        work = sum(item.seconds * n for item, n in copies) * (self.max_attempts + 2)
        delay = max(publish.delay for publish in self.publishes)
        delay += sum(sum(item.deferrals) for item, _ in copies)
        delay += sum(item.failures * (item.retry_after or 0) for item, _ in copies)
        return 30 + delay + work + self.max_attempts * LONGEST_RETRY + (2 + crashes) * comeback

    def __str__(self):
        lines = [
            f"{self.style} handler, {self.format} format, lease {self.lease}, max_attempts "
            f"{self.max_attempts}, latency {self.latency}, publishers' shards {self.publishers}",
            *(f"{name}: {plan}" for name, plan in self.listeners.items()),
        ]
        return "\n".join(lines)


class Theme(NamedTuple):
    """Odds that favour one kind of race, as choices to draw from. Even odds would find few."""

    listeners: tuple = (1, 1, 2, 2, 3)
    shards: tuple = (1, 1, 1, 2, 3)
    max_idles: tuple = (0, 0.1, 0.1, 1, 5)
    leases: tuple = _LEASES
    latencies: tuple = (0.002, 0.02, 0.02, 0.2)
    hows: tuple = ("alone", "alone", "stream", "together", "packed", "unpacked")
    delays: tuple = (0, 0, 0, 0, 0, 1, 1, 3, 20, 200)
    natures: tuple = ("slow", "slow", "flaky", "flaky", "broken", "rejected", "killer", "huge")
    quick_share: int = 6
    pauses: tuple = (2, 12, 30, 70, 300)
    faults: tuple = ALL_FAULTS
    styles: tuple = ("plain", "plain", "plain", "serial", "batch", "pipeline")
    nature_odds: float = 0.2
    """Each run has only some natures, so that none always hides another."""


def generate(rng, theme):
    """Publishes and faults crowd around a few moments, since races need them close together."""
    usual_shards = rng.choice(theme.shards)
    mismatched = rng.random() < 0.2

    def shards():
        return rng.randint(1, 4) if mismatched else usual_shards

    listeners = {
        f"L{n}": _listener(rng, theme, shards(), restarts=n == 1 or rng.random() < 0.4)
        for n in range(1, 1 + rng.choice(theme.listeners))
    }
    publishers = {f"P{n}": shards() for n in range(1, 1 + rng.randint(1, 3))}
    natures = [nature for nature in theme.natures if rng.random() < theme.nature_odds]
    items = _items(rng, ["quick"] * theme.quick_share + natures)
    publishes, faults, moment = [], [], rng.choice((0, 8, 12, 12))
    for _ in range(rng.choice((1, 1, 2, 3))):
        for _ in range(rng.randint(1, 3)):
            publishes.append(_publish(rng, theme, near(rng, moment), [*publishers], items))
        for _ in range(rng.choice((0, 1, 1, 2, 3, 4))):
            at = near(rng, rng.choice(publishes[-2:]).at) - rng.choice((0, 0, 0.5, 2))
            targets = [*listeners], [*publishers]
            faults.append(random_fault(rng, max(0, at), *targets, theme.faults, theme.pauses))
        moment += rng.uniform(2, 30)
    return Scenario(
        style=rng.choice(theme.styles),
        lease=rng.choice(theme.leases),
        max_attempts=rng.choice((1, 2, 3, 3, 5)),
        latency=rng.choice(theme.latencies),
        listeners=listeners,
        publishers=publishers,
        publishes=publishes,
        faults=faults,
    )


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
            seconds=rng.choice(_SECONDS.get(nature, (0, 0, 0.02))),
            failures=rng.randint(1, 2) if nature == "flaky" else 0,
            deferrals=_deferrals(rng) if nature == "deferring" else (),
        )
        if nature in ("killer", "huge", "long") and rng.random() < 0.7:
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


def _deferrals(rng):
    return tuple(rng.choices((0, 1, 3, 20), k=rng.randint(1, 3)))
