"""Results as tables, for the terminal and the performance page, and as a chart."""

import os
import platform
import re
import sqlite3
from dataclasses import dataclass, field
from importlib.metadata import distributions
from pathlib import Path

import psutil
import rich
import rich.table

from tests.support import azurite

PAGE = Path(__file__).parents[1] / "docs/performance.md"

_PACKAGES = {"azure-servicebus", "azure-storage-queue", "celery", "dramatiq", "dramatiq-azure"}
_PACKAGES |= {"huey", "pgqueuer", "pydantic", "pykka", "wakeq"}
_INK, _OURS, _THEIRS = "#7d8590", "#2f81f7", "#8b949e"  # Each shows on white and on black.


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    bars: dict[str, float] = field(default_factory=dict)
    """Drain rates, for the page's chart."""

    def add(self, *cells):
        self.rows.append([*cells, *[""] * (len(self.columns) - len(cells))])

    def markdown(self):
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Results(Table):
    """Named figures. In a `unit`, {} stands for the number."""

    def __init__(self):
        super().__init__(["Measure", "Result"])

    def note(self, name, value, unit="{}"):
        self.add(name, unit.format(number(value)))


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(title, tables):
    rich.print(f"\n[bold]{title}")
    for table in tables:
        drawn = rich.table.Table(*table.columns)
        for row in table.rows:
            drawn.add_row(*row)
        rich.print(drawn)


def write(name, tables, page=PAGE):
    """Replace what stands between a section's markers, and redraw its chart if it has one."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} needs the markers {start} and {end}")
    body = "\n\n".join([start, *(table.markdown() for table in tables), end])
    page.write_text(before + body + after)
    for table in tables:
        if table.bars:
            _draw(table.bars, page.with_suffix(".svg"))


def machine():
    cpus = Path("/proc/cpuinfo")
    model = cpus.exists() and re.search(r"model name\s*: (.+)", cpus.read_text())
    memory = psutil.virtual_memory().total / 2**30
    versions = {f"{d.name} {d.version}" for d in distributions() if d.name.lower() in _PACKAGES}
    table = Table(["Part", "Used"])
    table.add("Processor", f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores")
    table.add("System", f"{platform.system()} {platform.machine()}, {memory:.0f} GB of memory")
    table.add("Python", f"{platform.python_version()}, with SQLite {sqlite3.sqlite_version}")
    table.add("Packages", ", ".join([f"Azurite {azurite.VERSION}", *sorted(versions)]))
    return table


def _draw(bars, path):
    import matplotlib
    from matplotlib.figure import Figure

    style = dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], _INK)
    style |= {"svg.fonttype": "none", "svg.hashsalt": "wakeq", "font.size": 10}
    names = sorted(bars, key=bars.get)
    rates = [bars[name] for name in names]
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(7, 0.4 + 0.3 * len(bars)), layout="constrained")
        axes = figure.subplots()
        colours = [_OURS if name.startswith("wakeq") else _THEIRS for name in names]
        drawn = axes.barh(names, rates, height=0.65, color=colours, log=True)
        axes.bar_label(drawn, list(map(number, rates)), padding=4)
        axes.set_xlim(1, 8 * max(rates))
        axes.set_xlabel("Items drained a second (log scale)", color=_INK)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
