"""The types by which a checker keeps a function's signature, and holds its hooks to it."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from .._snapshot import Found

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Find_co = TypeVar("_Find_co", covariant=True)
_Void_co = TypeVar("_Void_co", covariant=True)

_MayAwait: TypeAlias = Awaitable[_R] | _R


class Decorator(Protocol):
    def __call__(self, function: Callable[_P, _R], /) -> Callable[_P, _R]: ...


class DecoratorWithHooks(Generic[_P, _Find_co, _Void_co]):
    """A checker sees the hooks first. So this carries their parameters and their answers' types.

    It takes only a function that fits them. No two overloads may match one function: mypy would
    then give up on its signature.
    """

    def __init__(self, decorate: Callable[[Any], Any]) -> None:
        self._decorate = decorate

    @overload
    def __call__(
        self: "DecoratorWithHooks[_P, _MayAwait[Found[_R] | None], _MayAwait[bool]]",
        function: Callable[_P, Coroutine[Any, Any, _R]],
        /,
    ) -> Callable[_P, Coroutine[Any, Any, _R]]: ...
    @overload
    def __call__(
        self: "DecoratorWithHooks[_P, None, bool]", function: Callable[_P, _R], /
    ) -> Callable[_P, _R]: ...
    @overload
    def __call__(
        self: "DecoratorWithHooks[_P, Found[_R] | None, bool]", function: Callable[_P, _R], /
    ) -> Callable[_P, _R]: ...
    def __call__(self, function: Any, /) -> Any:
        return self._decorate(function)
