"""Draws a page from its template. Whatever a template prints is escaped, and holds no key."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse

from triggers._runtime.text import counted
from wakeq.dashboard import text
from wakeq.dashboard.letters import letter_key

T = TypeVar("T")


def _finalize(value: object) -> object:
    return value if isinstance(value, Markup | int) else text.visible(str(value))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    counted=counted,
    relative=text.relative,
    preview=text.preview,
    item_text=text.item_text,
    letter_key=letter_key,
    figure="{:,}".format,
)


def url(request: Request, path: str = "", **query: object) -> str:
    """A path under the prefix at which the dashboard is mounted."""
    prefix = quote(request.scope.get("root_path", "").rstrip("/"))
    return f"{prefix}/{path}" + (f"?{urlencode(query)}" if query else "")


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    html = _templates.get_template(f"{template}.html").render(
        url=lambda path="", **query: escape(url(request, path, **query)),
        may_write=request.scope["wakeq.may_write"],
        state=request.scope.get("wakeq.state"),
        **values,
    )
    return HTMLResponse(html, status)


@dataclass(frozen=True, slots=True)
class Paged(Generic[T]):
    """The part of a long list that `?page=` asks for."""

    rows: Sequence[T]
    number: int
    last: int

    @classmethod
    def of(cls, request: Request, rows: Sequence[T], size: int) -> "Paged[T]":
        asked, last = request.query_params.get("page", "")[:9], math.ceil(len(rows) / size)
        number = max(1, min(int(asked) if asked.isdecimal() else 1, last))
        return cls(rows[(number - 1) * size : number * size], number, last)
