"""`python -m tests.simulation --seeds 10000` runs that many; `--seed N` shows one in full."""

import argparse
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import simulate


def _without_trace(seed):
    return simulate(seed)._replace(trace=[])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, help="how many seeds to run (300; 1 with --seed)")
    parser.add_argument("--seed", type=int, help="the first seed (0)")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in (1)")
    args = parser.parse_args()
    if args.seed is not None and args.seeds is None:
        print(outcome := simulate(args.seed))
        return bool(outcome.violation)
    first, count = args.seed or 0, args.seeds or 300
    began, tally, failed = time.monotonic(), Counter(), []
    with ProcessPoolExecutor(args.jobs) as pool:
        for outcome in pool.map(_without_trace, range(first, first + count), chunksize=20):
            tally.update(outcome.tally)
            if outcome.violation:
                failed.append(outcome.seed)
                print(outcome, flush=True)
    for name, total in sorted(tally.items()):
        print(f"{total:>12,} {name}")
    print(f"{count:,} seeds in {time.monotonic() - began:.0f} s: {len(failed)} with a violation")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
