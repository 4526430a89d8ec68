"""Headers: small text values that travel with an item, such as a request id or a trace context."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from pubsub.errors import InvalidItem
from pubsub.queue import Queue, require_queue
from triggers._runtime.user_code import is_async

Headers = Mapping[str, str]
HeadersFunction = Callable[[], Headers | None]

MAX_HEADER_BYTES = 2048
"""The limit on one item's names and values together, as UTF-8, apart from its trace context."""
MAX_TRACE_LENGTH = 600
"""The limit on the characters of its trace context."""
TRACE_HEADERS = ("traceparent", "tracestate")


class ReadOnlyHeaders(dict[str, str]):
    """Many items share one of these, so nobody may change it.

    Unlike a `MappingProxyType`, it can be hashed, pickled and written as JSON.
    """

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("headers are read-only; change a copy, made with dict(headers)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadOnlyHeaders, (dict(self),)


NO_HEADERS: Headers = ReadOnlyHeaders()


def check_headers(headers: object) -> Headers:
    """Give a read-only copy. Raises `TypeError` or `InvalidItem`, which never quote a value."""
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a mapping of text to text, not {type(headers).__name__}")
    checked: dict[str, str] = {}
    size = trace_length = 0
    for name, value in headers.items():
        if not isinstance(name, str):
            raise TypeError(f"a header's name must be text, not {type(name).__name__}")
        if not isinstance(value, str):
            raise TypeError(
                f"header {name[:50]!r} must be text, not {type(value).__name__}; "
                "convert it with str()"
            )
        if not name:
            raise InvalidItem("a header's name must not be empty")
        try:
            # One character past the limit shows that it is too long, however long it is.
            raw_name, raw_value = (text[: MAX_HEADER_BYTES + 1].encode() for text in (name, value))
        except UnicodeEncodeError:
            raise InvalidItem(f"header {name[:50]!r} holds a lone surrogate") from None
        if name in TRACE_HEADERS:
            trace_length += len(value)
        else:
            size += len(raw_name) + len(raw_value)
        if size > MAX_HEADER_BYTES:
            raise InvalidItem(
                f"header {name[:50]!r} takes the headers past their limit of "
                f"{MAX_HEADER_BYTES:,} bytes in all; put large values in the item"
            )
        if trace_length > MAX_TRACE_LENGTH:
            raise InvalidItem(
                f"header {name!r} takes the trace context past its limit of "
                f"{MAX_TRACE_LENGTH} characters; shorten it or leave it out"
            )
        checked[raw_name.decode()] = raw_value.decode()
    return ReadOnlyHeaders(checked) if checked else NO_HEADERS


def check_headers_function(function: HeadersFunction | None) -> None:
    if function is not None and (not callable(function) or is_async(function)):
        raise TypeError(
            "headers must be a plain function that returns them, "
            'such as lambda: {"service": "shop"}'
        )


def gather_headers(
    queue: Queue[Any], function: HeadersFunction | None, given: Headers | None
) -> Headers:
    """The headers of one publish: the function's, overridden by those that the call gives."""
    require_queue(queue)
    own = function() if function else None
    if own is None and given is None:
        return NO_HEADERS
    try:
        parts = [check_headers(part) for part in (own, given) if part is not None]
        headers = parts[0] if len(parts) == 1 else check_headers({**parts[0], **parts[1]})
    except InvalidItem as error:
        raise InvalidItem(f"Queue {queue.name!r} refused the headers: {error}") from None
    if queue.format != "wakeq" and (names := headers.keys() - TRACE_HEADERS):
        raise InvalidItem(
            f"Queue {queue.name!r} has format={queue.format!r}, which cannot carry headers "
            f"such as {min(names)[:50]!r}. Put the value in the item, and pass no headers= "
            "to this call or to its publisher"
        )
    return headers


def with_trace(headers: Headers, trace: Headers) -> Headers:
    """`headers`, with `trace` in place of their own trace context. An empty one changes nothing."""
    if not trace:
        return headers
    others = {name: value for name, value in headers.items() if name not in TRACE_HEADERS}
    return ReadOnlyHeaders({**others, **trace})
