"""Splits a stream of JSON into items, in bounded memory, keeping each item's text as written."""

import json
import re
from collections.abc import Callable
from typing import NoReturn

from pydantic_core import from_json, to_json

from pubsub.codec import MAX_ITEM_BYTES, MAX_NESTING
from wakeq.cli.decoding import BadInput, Read, decoded

_LOOK_AHEAD = 4 * 1024 * 1024
_LONGEST_TOKEN = 16
_SHORT_ITEM = 256 * 1024

# Files that were joined with `cat` have byte order marks between their items.
_GAP = re.compile(r"[ \t\n\ufeff]*")
_END_OF_LINE = re.compile(r"[ \t]*(\n)[ \t\n\ufeff]*")
_END_OF_ELEMENT = re.compile(r"[ \t\n]*([,\]])[ \t\n]*")
_LAYOUT = re.compile(r"\n[ \t\n]*")
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"
_LAST_COMMA = "no comma may come before a closing bracket"
_NOT_FINITE = "JSON has no NaN or Infinity"
_TOO_LARGE = "a number in it is so large that it would be read as infinity; put it in quotes"
_CLEARER_MESSAGES = {
    "expected value": _NOT_FINITE,
    "invalid number": _NOT_FINITE,
    "recursion limit exceeded": _TOO_DEEP,
}
_COMMON_MISTAKES = {
    ("//", "/*", "#"): "JSON has no comments",
    ("```",): "remove the Markdown fence",
    ("'", "\u201c"): 'JSON needs plain double quotes (")',
    ("True", "False", "None"): "JSON has true, false and null, in lower case",
    ("\x1f\udc8b",): "this is gzip; pipe it through gunzip",
}


def check_json(body: bytes) -> None:
    """Raises `ValueError` unless the parser that listeners use takes it, and every number in it."""
    # That parser reads a number that is too large as infinity, which shows when it is written.
    if b"Infinity" in (written := to_json(from_json(body, allow_inf_nan=False))):
        try:
            from_json(written, allow_inf_nan=False)
        except ValueError:
            raise ValueError(_TOO_LARGE) from None


class JsonItems:
    """Reads one JSON array, or else values that each end a line (they may span several).

    `emit` gets the items in batches: all that are complete are emitted before each `read`, and
    before `BadInput` is raised.
    """

    def __init__(self, read: Read, emit: Callable[[list[bytes]], None]) -> None:
        self._texts, self._emit = decoded(read), emit
        self._text, self._at = "", 0
        self._lines_dropped = self._columns_dropped = 0
        self._ended = False
        self._ready: list[bytes] = []
        # Only a value's end is wanted, so its numbers are not converted.
        self._scan = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode

    def parse(self, *, lines: bool | None = None, named_as_lines: bool = False) -> None:
        """`lines` says whether top-level values are the items; None lets the input show it."""
        try:
            if not self._skip_gap():
                return
            if lines is None:
                lines = self._looks_like_lines(named_as_lines)
            if lines:
                while self._skip_gap():
                    self._take_complete_items(_END_OF_LINE)
            else:
                self._parse_array()
        finally:
            self._emit_ready()

    def _looks_like_lines(self, named_as_lines: bool) -> bool:
        """Arrays are items themselves only if a second value follows the first."""
        if self._text[self._at] != "[":
            return True
        while not (self._ended or "\n" in self._text[self._at :].rstrip()):
            if len(self._text) > _LOOK_AHEAD:
                return False
            self._read_more()
        try:
            _, end = self._scan(self._text, self._at)
        except (ValueError, RecursionError):
            return named_as_lines and not _GAP.fullmatch(self._first_line()[1:])
        if (after := _END_OF_LINE.match(self._text, end)) and after.end() < len(self._text):
            return True
        if named_as_lines and "\n" not in self._text[self._at : end]:
            raise BadInput(
                "The file is named like JSON Lines, and its only line is an array: pass --lines "
                "if that is one item, or --array if its elements are the items"
            )
        return False

    def _first_line(self) -> str:
        return self._text[self._at :].partition("\n")[0]

    def _parse_array(self) -> None:
        if self._text[self._at] != "[":
            self._refuse(self._at, "--array was given, but no array starts here")
        self._at += 1
        closed = self._skip_gap() and self._text[self._at] == "]"
        self._at += closed
        while not closed:
            if not self._skip_gap():
                raise BadInput("The input ends before its array does")
            closed = self._take_complete_items(_END_OF_ELEMENT)
        if self._skip_gap():
            self._refuse(
                self._at,
                "more follows the array whose elements were taken as the items; "
                "if each array is one item, pass --lines",
            )

    def _take_complete_items(self, ending: re.Pattern[str]) -> bool:
        """Take the complete items in the text so far. Returns whether the array has ended."""
        text, scan, ready = self._text, self._scan, self._ready
        while self._at < len(text):
            try:
                _, end = scan(text, self._at)
            except json.JSONDecodeError as error:
                open_string = error.msg.startswith("Unterminated")
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
                if ending is _END_OF_ELEMENT and text[self._at] == "]":
                    problem = _LAST_COMMA
                self._read_more_or_refuse(error.pos, problem, cut_off=open_string)
                return False
            except RecursionError:
                self._refuse(None, _TOO_DEEP)
            if not (after := ending.match(text, end)):
                wanted = "the end of the line" if ending is _END_OF_LINE else "',' or ']'"
                self._read_more_or_refuse(
                    self._after_gap(end), f"Expecting {wanted}", cut_off=False
                )
                return False
            ready.append(self._checked(text[self._at : end]))
            self._at = after.end()
            if after[1] == "]":
                return True
        return False

    def _checked(self, item: str) -> bytes:
        """As one line, if the parser that listeners use accepts it."""
        try:
            body = (_LAYOUT.sub("", item) if "\n" in item else item).encode()
            check_json(body)
        except UnicodeEncodeError:
            self._refuse(None, "it is not UTF-8; save the file as UTF-8")
        except ValueError as error:
            problem = str(error).partition(" at line ")[0]
            self._refuse(None, _CLEARER_MESSAGES.get(problem, problem))
        return body

    def _read_more_or_refuse(self, position: int, problem: str, *, cut_off: bool) -> None:
        """What fails at the very end of the text may only be incomplete."""
        rest = self._text[position : position + _LONGEST_TOKEN]
        if self._ended or not (cut_off or (len(rest) < _LONGEST_TOKEN and "\n" not in rest)):
            if position >= len(self._text):
                position, problem = len(self._text.rstrip()), "the input ends too soon"
            self._refuse(
                position, self._common_mistake(position) or problem[0].lower() + problem[1:]
            )
        if len(self._text) - self._at > MAX_ITEM_BYTES:
            self._refuse(None, f"an item may have at most {MAX_ITEM_BYTES:,} bytes")
        self._read_more()

    def _common_mistake(self, position: int) -> str | None:
        """Names what people often write that is not JSON."""
        before, rest = self._text[:position].rstrip(), self._text[position : position + 8]
        if before.endswith(",") and rest.startswith(("]", "}")):
            return _LAST_COMMA
        return next(
            (why for start, why in _COMMON_MISTAKES.items() if rest.startswith(start)), None
        )

    def _after_gap(self, position: int) -> int:
        gap = _GAP.match(self._text, position)
        return gap.end() if gap else position

    def _skip_gap(self) -> bool:
        """Returns False at the end of the input."""
        while (start := self._after_gap(self._at)) == len(self._text) and not self._ended:
            self._at = start
            self._read_more()
        self._at = start
        return start < len(self._text)

    def _read_more(self) -> None:
        self._emit_ready()
        line, column = self._line_and_column(self._at)
        self._lines_dropped, self._columns_dropped = line - 1, column - 1
        parts = [self._text[self._at :], self._next_text()]
        # A long item is scanned again after each read, so let its text double first.
        wanted = len(parts[0]) if len(parts[0]) > _SHORT_ITEM else 0
        while (wanted := wanted - len(parts[-1])) > 0 and not parts[-1].endswith("\n"):
            parts.append(self._next_text())
        self._text, self._at = "".join(parts), 0

    def _next_text(self) -> str:
        """The input ends with a line break, whether or not it has one."""
        text = next(self._texts, None)
        self._ended = text is None
        return "\n" if text is None else text

    def _emit_ready(self) -> None:
        if self._ready:
            ready, self._ready = self._ready, []
            self._emit(ready)

    def _line_and_column(self, position: int) -> tuple[int, int]:
        breaks = self._text.count("\n", 0, position)
        column = position - self._text.rfind("\n", 0, position)
        return self._lines_dropped + breaks + 1, column + (0 if breaks else self._columns_dropped)

    def _refuse(self, position: int | None, problem: str) -> NoReturn:
        first, _ = self._line_and_column(self._at)
        if position is not None:
            line, column = self._line_and_column(position)
            problem += (
                f" (column {column})" if line == first else f" (line {line}, column {column})"
            )
        raise BadInput(f"Line {first} is not a valid item: {problem}")
