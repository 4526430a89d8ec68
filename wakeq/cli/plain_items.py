"""Splits input that is not JSON into items: one for each line, or one for the whole file."""

import itertools
import re
from collections.abc import Callable
from typing import AnyStr

from pubsub.stores.base import MAX_MESSAGE_BYTES
from wakeq.cli.decoding import BadInput, Read, decoded

_UNDECODED = re.compile(r"[\ud800-\udfff]")
_TOO_LONG = f"is too long: a message holds {MAX_MESSAGE_BYTES:,} bytes"


def text_lines(read: Read, emit: Callable[[list[str]], None]) -> None:
    """Each line that is not blank. All that are complete are emitted before the next `read`."""
    number, unfinished = 0, ""
    for text in itertools.chain(decoded(read), ["\n"]):
        *lines, unfinished = (unfinished + text).split("\n")
        ready = []
        try:
            for line in lines:
                number += 1
                # Files that were joined with `cat` have byte order marks between their lines.
                if (item := line.removeprefix("\ufeff")).strip():
                    ready.append(_checked(item, f"Line {number}"))
        finally:
            emit(ready)
        _checked(unfinished, f"Line {number + 1}")


def whole_text(read: Read, emit: Callable[[list[str]], None]) -> None:
    whole = ""
    for text in decoded(read):
        whole = _checked(whole + text, "The input")
    emit([_not_empty(whole)])


def whole_bytes(read: Read, emit: Callable[[list[bytes]], None]) -> None:
    whole = b""
    while data := read():
        if len(whole := whole + data) > MAX_MESSAGE_BYTES:
            raise BadInput(f"The input {_TOO_LONG}, after base64")
    emit([_not_empty(whole)])


def _checked(text: str, where: str) -> str:
    if _UNDECODED.search(text):
        raise BadInput(f"{where} is not UTF-8; save the file as UTF-8, or pass --format bytes")
    if len(text) > MAX_MESSAGE_BYTES:
        raise BadInput(f"{where} {_TOO_LONG}")
    return text


def _not_empty(whole: AnyStr) -> AnyStr:
    """Most often, the command before it in a pipe has failed."""
    if not whole:
        raise BadInput("The input is empty")
    return whole
