"""The decorator that `on` and `on_batch` give, and what type checkers know of a handler."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from listener.delivery import Delivery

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


class _Handler(Protocol[T_contra, Result_co, P, R_co]):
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
    def __call__(self, fn: _Handler[T, Result, P, R]) -> Callable[P, R]: ...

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
