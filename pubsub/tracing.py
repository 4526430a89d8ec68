"""Carries OpenTelemetry's trace context from `publish` to the handler, in an item's headers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pubsub.headers import MAX_TRACE_LENGTH, NO_HEADERS, Headers

_UNTRACED = contextlib.nullcontext(NO_HEADERS)
_UNSET_PROVIDERS = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_ID, _COUNT = "messaging.message.id", "messaging.batch.message_count"


def is_on() -> bool:
    return not isinstance(trace.get_tracer_provider(), _UNSET_PROVIDERS)


def attributes(queue_name: str) -> dict[str, str]:
    """What every span and metric says about its queue."""
    return {"messaging.system": "wakeq", "messaging.destination.name": queue_name}


def current_headers() -> dict[str, str]:
    """The current trace context: `traceparent`, and any `tracestate` that fits. May be empty."""
    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    if len(" ".join(headers.values())) > MAX_TRACE_LENGTH:
        del headers["tracestate"]
    return headers


def sending(queue_name: str) -> AbstractContextManager[Headers]:
    """A span around a publish. Gives the trace context for its items to carry, if tracing is on."""
    return _sending(queue_name) if is_on() else _UNTRACED


@contextlib.contextmanager
def _sending(queue_name: str) -> Iterator[Headers]:
    with _span("send", queue_name, trace.SpanKind.PRODUCER, None, [], {}):
        yield current_headers()


def sent_one(item_id: str) -> None:
    trace.get_current_span().set_attribute(_ID, item_id)


def sent_many(count: int) -> None:
    trace.get_current_span().set_attribute(_COUNT, count)


def processing(
    queue_name: str, ids: Sequence[str], headers_of_each_item: Iterable[Headers]
) -> AbstractContextManager[object]:
    """A span around a handler: a child of its item's publish, or linked to those of a batch."""
    traces = dict.fromkeys(
        (headers["traceparent"], headers.get("tracestate", ""))
        for headers in headers_of_each_item
        if "traceparent" in headers
    )
    origins = [_context(parent, state) for parent, state in traces]
    links = [trace.Link(trace.get_current_span(origin).get_span_context()) for origin in origins]
    about: dict[str, str | int] = {_ID: ids[0]} if len(ids) == 1 else {_COUNT: len(ids)}
    parent = origins[0] if len(origins) == 1 else Context()
    return _span("process", queue_name, trace.SpanKind.CONSUMER, parent, links, about)


def _context(parent: str, state: str) -> Context:
    carrier = {"traceparent": parent, "tracestate": state}
    return TraceContextTextMapPropagator().extract(carrier, Context())


@contextlib.contextmanager
def _span(
    operation: str,
    queue_name: str,
    kind: trace.SpanKind,
    parent: Context | None,
    links: list[trace.Link],
    about: dict[str, str | int],
) -> Iterator[None]:
    all_attributes = {
        **attributes(queue_name),
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        **about,
    }
    tracer = trace.get_tracer("wakeq")
    with tracer.start_as_current_span(
        f"{operation} {queue_name}", parent, kind, all_attributes, links
    ) as span:
        try:
            yield
        except Exception as error:
            name = f"{type(error).__module__}.{type(error).__qualname__}"
            span.set_attribute("error.type", name.removeprefix("builtins."))
            raise
