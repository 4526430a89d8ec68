"""Runs the sections that are asked for, and writes their tables to the performance page."""

import argparse
import importlib
import sys
import time
import traceback

from benchmarks import report

SECTIONS = [
    *("peers", "embedded", "latency", "streams", "idle", "sharing", "scale", "fibers", "agent"),
    *("jobs", "keys", "limits", "topics", "outbox", "dashboard", "operations", "features"),
]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--quick", action="store_true", help="small sizes; write nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is named {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    broken = []
    for name in arguments.sections or SECTIONS:
        began = time.monotonic()
        try:
            tables = importlib.import_module(f"benchmarks.{name}").run(arguments.quick)
        except Exception:
            traceback.print_exc()
            broken.append(name)
            continue
        report.show(f"{name} ({time.monotonic() - began:.0f} s)", tables)
        if not arguments.quick:
            report.write(name, tables)
            report.write("machine", [report.machine()])
    if broken:
        sys.exit(f"These sections did not finish: {', '.join(broken)}")


if __name__ == "__main__":
    main()
