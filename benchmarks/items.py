"""The items that every contender moves, and the ledger that shows each was handled."""

import functools
import random
import string
import time
from datetime import UTC, datetime
from multiprocessing.sharedctypes import RawArray

from pydantic import BaseModel

ACCOUNTS = 10_000
_BYTES_BESIDE_THE_NOTE = 88
_PROSE_BYTES = 1_000_000


class Item(BaseModel):
    n: int
    account: str
    cents: int
    at: datetime
    note: str


def items(numbers, size=200):
    """Items of about `size` bytes as JSON, made and validated as they are asked for.

    Their fields recur only far beyond the reach of a pack or of a compressor's window.
    """
    variety = _variety(size)
    for n in numbers:
        account, cents, at, note = variety[n % len(variety)]
        yield Item(n=n, account=account, cents=cents, at=at, note=note)


@functools.cache
def _variety(size):
    chance, length = random.Random(0), size - _BYTES_BESIDE_THE_NOTE
    count = max(1, min(ACCOUNTS, 2 * _PROSE_BYTES // size))
    prose = _prose() * (count * length // _PROSE_BYTES + 1)
    return [
        (
            f"acct-{account:05}",
            chance.randrange(1_000_000),
            datetime.fromtimestamp(1_700_000_000 + chance.randrange(30_000_000), UTC),
            prose[index * length : (index + 1) * length],
        )
        for index, account in enumerate(chance.sample(range(ACCOUNTS), count))
    ]


@functools.cache
def _prose():
    """Made-up words, among random references that no compressor can foresee."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=3 + n % 7)) for n in range(500)]
    phrases = (
        f"{' '.join(chance.choices(words, k=10))} {chance.randbytes(12).hex()} "
        for _ in range(_PROSE_BYTES // 80)
    )
    return "".join(phrases)[:_PROSE_BYTES]


class Ledger:
    """When each item was handled, by its number, in memory that processes share."""

    def __init__(self, count):
        self._shared = RawArray("d", count)

    @property
    def times(self):
        return memoryview(self._shared).cast("B").cast("d")

    def handler(self):
        """All that any contender does with an item."""
        times, now = self.times, time.monotonic

        def handle(item):
            times[item.n] = now()

        return handle

    def wait(self, numbers, patience=60):
        """Give the time by which all these were handled. Fail if one is awaited too long."""
        times = self.times
        for n in numbers:
            if not times[n]:
                deadline = time.monotonic() + patience
                while not times[n]:
                    if time.monotonic() > deadline:
                        raise RuntimeError(f"item {n} was never handled")
                    time.sleep(0.005)
        return max(times[numbers.start : numbers.stop])
