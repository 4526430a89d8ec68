"""`--seeds 10000` runs that many of each family; `--family wake --seed N` shows one in full."""

import argparse
import functools
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.families import FAMILIES, simulate


def _without_trace(family, seed):
    return simulate(family, seed)._replace(trace=[])


def _run_family(pool, family, seeds):
    """Gives whether any seed ended in a violation."""
    began, tally, failed = time.monotonic(), Counter(), 0
    for result in pool.map(functools.partial(_without_trace, family), seeds, chunksize=20):
        tally.update(result.tally)
        if result.violation:
            failed += 1
            print(result, flush=True)
    for name, total in sorted(tally.items()):
        print(f"{total:>12,} {name}")
    took = time.monotonic() - began
    print(f"{family}: {len(seeds):,} seeds in {took:.0f} s: {failed} with a violation", flush=True)
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, help="the family of scenarios (all)")
    parser.add_argument("--seeds", type=int, help="how many seeds to run (300; 1 with --seed)")
    parser.add_argument("--seed", type=int, help="the first seed (0)")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in (1)")
    args = parser.parse_args()
    families = [args.family] if args.family else list(FAMILIES)
    if args.seed is not None and args.seeds is None:
        results = [simulate(family, args.seed) for family in families]
        print(*results, sep="\n")
        return any(result.violation for result in results)
    first = args.seed or 0
    seeds = range(first, first + (args.seeds or 300))
    with ProcessPoolExecutor(args.jobs) as pool:
        failed = [_run_family(pool, family, seeds) for family in families]
    return any(failed)


if __name__ == "__main__":
    raise SystemExit(main())
