"""Remembers a queue's recent depths and triggers, and lays them out as a chart."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

STEP = 2
"""Seconds for each point of a chart."""
_FEWEST_STEPS, _MOST_STEPS = 30, 150


class History:
    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        self._triggers: Counter[int] = Counter()
        self._triggers_in_all = 0

    def record(self, now: float, depth: int | None, triggers_in_all: int) -> None:
        step = int(now // STEP)
        if depth is not None:
            self._depths[step] = depth
        self._triggers[step] += triggers_in_all - self._triggers_in_all
        self._triggers_in_all = triggers_in_all
        for points in self._depths, self._triggers:
            if len(points) > _MOST_STEPS + 1:
                del points[next(iter(points))]

    def depths(self, steps: range) -> list[int]:
        """An idle queue is not counted, so each depth holds until the next."""
        earlier = (depth for step, depth in reversed(self._depths.items()) if step < steps.start)
        depth = next(earlier, next(iter(self._depths.values()), 0))
        return [depth := self._depths.get(step, depth) for step in steps]

    def triggers(self, steps: range) -> list[int]:
        return [self._triggers.get(step, 0) for step in steps]


@dataclass(frozen=True, slots=True)
class Chart:
    """Coordinates are for an SVG that is `width` wide and 100 high, with 0 at the top."""

    depths: list[int]
    triggers: list[int]
    start: int
    """Nothing is known of the steps before this one."""

    @classmethod
    def of(cls, histories: Sequence[History], since: float, now: float) -> "Chart":
        """The sum of these histories, which began at `since`."""
        last = int(now // STEP)
        length = min(max(last - int(since // STEP) + 1, _FEWEST_STEPS), _MOST_STEPS)
        steps = range(last + 1 - length, last + 1)
        return cls(
            _sum([history.depths(steps) for history in histories], length),
            _sum([history.triggers(steps) for history in histories], length),
            max(0, int(since // STEP) - 1 - steps.start),
        )

    @property
    def width(self) -> int:
        return len(self.depths) - 1

    @property
    def seconds(self) -> int:
        return len(self.depths) * STEP

    @property
    def line(self) -> str:
        """The depth's points. A level stretch needs only its two ends."""
        peak, points = max(self.depths) or 1, []
        known = enumerate(self.depths[self.start :], self.start)
        for depth, level in itertools.groupby(known, lambda point: point[1]):
            xs = [x for x, _ in level]
            points += [f"{x},{100 - 100 * depth / peak:.0f}" for x in sorted({xs[0], xs[-1]})]
        return " ".join(points)

    @property
    def bars(self) -> str:
        """A path with one upright stroke for each step that had triggers."""
        peak = max(self.triggers)
        return "".join(
            f"M{x} 100V{90 - 90 * count / peak:.0f}"
            for x, count in enumerate(self.triggers)
            if count
        )


def _sum(series: list[list[int]], length: int) -> list[int]:
    return list(map(sum, zip([0] * length, *series, strict=True)))
