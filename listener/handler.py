"""A user's function, and how it wants to be called."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from listener.delivery import Delivery
from pubsub.queue import Queue
from triggers._runtime.user_code import is_async

_DELIVERY_TYPES = (Delivery, list[Delivery], Delivery | None)


class Batching(NamedTuple):
    size: int
    max_wait: float


@dataclass
class Handler:
    fn: Callable[..., Any]
    output: Queue[Any] | None = None
    serial_by: Callable[[Any], Hashable] | None = None
    batching: Batching | None = None

    def __post_init__(self) -> None:
        fn = self.fn
        if not callable(fn):
            raise TypeError(f"a handler must be a function, not {fn!r}")
        self.name: str = getattr(fn, "__qualname__", type(fn).__name__)
        if not self.output and (inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)):
            raise TypeError(f"{self.name} yields, so it needs output= for what it yields")
        self.is_async = is_async(fn)
        self.with_delivery = self._bind_delivery()
        """Takes an item and its `Delivery`; None if the function wants only the item."""

    def _bind_delivery(self) -> Callable[[Any, Any], Any] | None:
        fn = self.fn
        try:
            signature = inspect.signature(fn)
        except ValueError:  # Some built-in functions have none.
            return None
        parameters = list(signature.parameters.values())
        # The first is the item, whatever its type is called, unless the second must be given one.
        candidates = parameters[1:]
        if candidates and candidates[0].default is inspect.Parameter.empty:
            candidates.append(parameters[0])
        wanted = next((p for p in candidates if _is_delivery(fn, p)), None)

        def call_with(target: Callable[..., Any]) -> Callable[[Any, Any], Any]:
            if wanted is None:
                return lambda item, delivery: target(item)
            if wanted is parameters[0]:
                return lambda item, delivery: target(delivery, item)
            if wanted.kind is wanted.POSITIONAL_ONLY:
                return target
            return lambda item, delivery: target(item, **{wanted.name: delivery})

        try:
            call_with(signature.bind)(None, None)
        except TypeError as error:
            raise TypeError(
                f"{self.name} must take the item, and may take a parameter annotated as "
                f"Delivery: {error}"
            ) from None
        return call_with(fn) if wanted else None


def _is_delivery(fn: Callable[..., Any], parameter: inspect.Parameter) -> bool:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        scope = {"Delivery": Delivery, **getattr(inspect.unwrap(fn), "__globals__", {})}
        try:
            annotation = eval(annotation, scope)
        except Exception:
            return False
    return annotation in _DELIVERY_TYPES
