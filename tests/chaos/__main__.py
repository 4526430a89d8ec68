"""`python -m tests.chaos`: a full chaos run, which exits with 1 if a promise is broken."""

import argparse
import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.backends import BACKENDS
from tests.chaos.run import Plan, run


def show(figures):
    print(*(f"{name}={value:,}" for name, value in vars(figures).items()), flush=True)


parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=Plan.__doc__)
for field in dataclasses.fields(Plan):
    parser.add_argument(
        f"--{field.name.replace('_', '-')}",
        type=field.type,
        default=field.default,
        choices=BACKENDS if field.name == "backend" else None,
        help="default: %(default)s",
    )
plan = Plan(**vars(parser.parse_args()))
folder = Path(tempfile.mkdtemp(prefix="wakeq-chaos-"))
print(f"{plan}\nLogs and journals are in {folder}, which is kept if the run fails.", flush=True)
if not run(plan, folder, show).passed:
    sys.exit("FAILED")
shutil.rmtree(folder)
print("Passed: nothing lost or stranded, jobs counted exactly, and keys and limits kept.")
