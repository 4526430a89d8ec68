"""Prints tables and JSON, in which users' text stays text."""

import base64
import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import orjson
from pydantic_core import from_json

from triggers._runtime.text import printable

if TYPE_CHECKING:  # Rich takes a tenth of a command's time, and JSON does not need it.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

UpdateBar = Callable[..., None]
"""Takes any of `completed`, `total`, `description` and `items`, by name."""

_PREVIEW = 200
_BEYOND_ASCII = re.compile(r"[^ -~]")


def console(*, stderr: bool = False) -> "Console":
    """A pipe has no width, so nothing is wrapped for one."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 10_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


@contextlib.contextmanager
def progress_bar(
    description: str, total: int | None = None, *, hidden: bool = False
) -> Iterator[UpdateBar | None]:
    """A bar on standard error, or None if that is not a terminal."""
    if hidden or not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[items]:,} items"),
        progress.TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
    ) as bar:
        yield functools.partial(bar.update, bar.add_task(description, total=total, items=0))


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence["str | int | Text"]]) -> "Table":
    """A heading that starts with ">" is for figures, which are aligned to the right."""
    from rich.table import Table
    from rich.text import Text

    def cell(value: str | int | Text) -> Text:
        if isinstance(value, Text):
            return value
        return Text(f"{value:,}" if isinstance(value, int) else printable(value))

    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        justify: Any = "right" if heading.startswith(">") else "left"
        grid.add_column(heading.removeprefix(">"), justify=justify, overflow="fold")
    for row in rows:
        grid.add_row(*map(cell, row))
    return grid


def item_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[str | int]],
    headers: Sequence[Mapping[str, str]],
) -> "Table":
    """A table with one row for each item, and a last column of headers if any item has some."""
    if not any(headers):
        return table(headings, rows)
    wider = [(*row, headers_text(each)) for row, each in zip(rows, headers, strict=True)]
    return table([*headings, "Headers"], wider)


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"


def text_of(body: bytes) -> str:
    return body.decode(errors="backslashreplace")


def preview(body: bytes, blob: str | None) -> str:
    text = text_of(body) if body or not blob else f"(in the blob {blob})"
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]}..."


def body_fields(
    body: bytes, blob: str | None, format: str = "wakeq", *, name: str = "item"
) -> dict[str, object]:
    """The field `name` is the body exactly as it was written, or else `text` if it is not JSON.

    `base64` gives the exact bytes where text cannot.
    """
    fields: dict[str, object] = {"blob": blob} if blob else {}
    if blob and not body:
        return fields
    if format not in ("text", "bytes"):
        with contextlib.suppress(ValueError):
            from_json(body, allow_inf_nan=False)
            return fields | {name: orjson.Fragment(body.translate(None, b"\r\n\t"))}
    fields["text"] = text = text_of(body)
    if format == "bytes" or text.encode() != body:
        fields["base64"] = base64.b64encode(body).decode()
    return fields


def header_fields(headers: Mapping[str, str]) -> dict[str, object]:
    return {"headers": dict(headers)} if headers else {}


def headers_text(headers: Mapping[str, str]) -> str:
    """As JSON, in which no value can pass for another header. Empty if there are none."""
    return orjson.dumps(dict(headers)).decode() if headers else ""


def print_json(value: object) -> None:
    """One line of ASCII, so that it holds no terminal controls and suits any encoding."""
    print(_BEYOND_ASCII.sub(_escape, orjson.dumps(value).decode()), flush=True)


def _escape(character: re.Match[str]) -> str:
    return "\\u" + character[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
