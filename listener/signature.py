"""A handler as it was declared: how it wants to be called, and what type checkers know of it."""

import functools
import inspect
import re
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import (
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    get_args,
    overload,
)

from listener.delivery import Delivery
from pubsub.queue import Queue
from triggers._runtime.user_code import is_async

T = TypeVar("T")
R = TypeVar("R")
Result = TypeVar("Result")
P = ParamSpec("P")
T_contra = TypeVar("T_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)
Result_co = TypeVar("Result_co", covariant=True)

_Returned: TypeAlias = T | list[T] | tuple[T, ...] | Iterator[T] | AsyncIterator[T] | None
Outputs: TypeAlias = _Returned[T] | Awaitable[_Returned[T]]
"""What a handler may give to an output queue of `T`."""


class _TypedHandler(Protocol[T_contra, Result_co, P, R_co]):
    """One function seen two ways: as it is declared, and as the listener calls it."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    @overload
    def __call__(self, item: T_contra, /, *args: Any, **kwargs: Any) -> Result_co: ...


class Registrar(Generic[T, Result]):
    """Takes a function from `T` to `Result`, and returns it unchanged."""

    def __init__(self, register: Callable[[Callable[..., Any]], None]) -> None:
        self._register = register

    @overload
    def __call__(self, fn: _TypedHandler[T, Result, P, R]) -> Callable[P, R]: ...

    # For a lambda, or a checker that cannot solve the above.
    @overload
    def __call__(
        self, fn: Callable[Concatenate[T, P], Result]
    ) -> Callable[Concatenate[T, P], Any]: ...

    @overload
    def __call__(self, fn: Callable[[Delivery, T], Result]) -> Callable[..., Any]: ...

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        self._register(fn)
        return fn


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
        """Takes an item and its `Delivery`. None if the function wants only the item."""

    def _bind_delivery(self) -> Callable[[Any, Any], Any] | None:
        if not (signature := _own_signature(self.fn)):
            return None
        place = _place_of_delivery(self.fn)

        def call_with(target: Callable[..., Any]) -> Callable[[Any, Any], Any]:
            if place is None:
                return lambda item, delivery: target(item)
            if isinstance(place, str):
                return lambda item, delivery: target(item, **{place: delivery})
            return target if place else lambda item, delivery: target(delivery, item)

        try:
            call_with(signature.bind)(None, None)
        except TypeError as error:
            raise TypeError(
                f"{self.name} must take the item, and may take a parameter annotated as "
                f"Delivery: {error}"
            ) from None
        return None if place is None else call_with(self.fn)


def _own_signature(fn: Callable[..., Any]) -> Signature | None:
    """The signature that is called, which `functools.wraps` would hide behind the wrapped one."""
    try:
        return inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # Built-in functions may have none, and neither have wrappers written in C.
        wrapped = _wrapped(fn)
        return wrapped and _own_signature(wrapped)


def _wrapped(fn: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function that `fn` decorates, with the same arguments bound."""
    if isinstance(fn, functools.partial):
        inner = _wrapped(fn.func)
        return inner and functools.partial(inner, *fn.args, **fn.keywords)
    if inspect.ismethod(fn):
        inner = _wrapped(fn.__func__)
        return inner and types.MethodType(inner, fn.__self__)
    if inspect.isfunction(call := type(fn).__call__) and not hasattr(fn, "__wrapped__"):
        return _wrapped(types.MethodType(call, fn))
    return getattr(fn, "__wrapped__", None)


def _place_of_delivery(fn: Callable[..., Any]) -> str | int | None:
    """Where `fn` takes a `Delivery`: a keyword, position 0 or 1, or nowhere."""
    if not (signature := _own_signature(fn)):
        return None
    parameters, wrapped = list(signature.parameters.values()), _wrapped(fn)
    kinds = {parameter.kind for parameter in parameters}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    # The first is the item, whatever its type is called, unless the second must be given one.
    candidates = [p for p in named if p is not parameters[0]]
    required = [p for p in candidates if p.default is p.empty]
    annotated = [*candidates, named[0]] if required else candidates
    wanted = next((p for p in annotated if _names_delivery(p.annotation, fn)), None)
    if wrapped and not wanted:
        # `functools.wraps` overwrote the wrapper's own annotations, so go by what else is known.
        by_name = [p for p in annotated if p.name in ("delivery", "deliveries")]
        unannotated = [p for p in required if p.annotation is p.empty]
        wanted = next(iter(by_name + unannotated), None)
    if wanted:
        if wanted is parameters[0]:
            return 0
        return 1 if wanted.kind is wanted.POSITIONAL_ONLY else wanted.name
    inner = _place_of_delivery(wrapped) if wrapped else None
    if isinstance(inner, str) and Parameter.VAR_KEYWORD in kinds:
        return inner
    if inner is not None and Parameter.VAR_POSITIONAL in kinds:
        return 1 if inner else 0
    return None


def _names_delivery(annotation: object, fn: Callable[..., Any], depth: int = 6) -> bool:
    """Looks inside unions, lists, `Annotated`, aliases and strings. An alias may contain itself."""
    if not depth:
        return False
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        scope = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__globals__", {})
        try:
            evaluated = eval(annotation, {**scope})
        except Exception:  # It may be imported only for type checkers.
            return bool(re.search(r"\bDelivery\b", annotation))
        return _names_delivery(evaluated, fn, depth - 1)
    if annotation is Delivery:
        return True
    parts = (annotation.__value__,) if hasattr(annotation, "__value__") else get_args(annotation)
    return any(_names_delivery(part, fn, depth - 1) for part in parts)
