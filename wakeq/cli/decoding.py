"""Turns the bytes of an input into text, as they arrive."""

import codecs
import io
import json
from collections.abc import Callable, Iterator

Read = Callable[[], bytes]
"""Gives the next bytes, and none at the end."""


class BadInput(Exception):
    """Says where the input is wrong, and why."""


def decoded(read: Read) -> Iterator[str]:
    """Every line ends in LF. Bytes that are not UTF-8 become surrogates, for the caller to name."""
    data = read()
    while 0 < len(data) < 4 and not data.endswith(b"\n") and (more := read()):
        data += more  # The first four bytes show the encoding.
    to_text = codecs.getincrementaldecoder(json.detect_encoding(data))("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(to_text, translate=True)
    try:
        while data:
            yield decoder.decode(data)
            data = read()
        yield decoder.decode(b"", True)
    except UnicodeDecodeError as error:
        raise BadInput(f"The input is not valid {error.encoding}; save it as UTF-8") from None
