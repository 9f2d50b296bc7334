"""What `once` can learn about a callable or a class without calling it."""

import asyncio
import dataclasses
import inspect
import sys
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from inspect import Parameter, Signature
from numbers import Number
from types import FunctionType, NoneType, SimpleNamespace
from typing import Any

import attrs
from typing_extensions import Format, get_annotations

# From Python 3.14, `signature` evaluates annotations, which may name what only a checker imports.
_UNEVALUATED: dict[str, Any] = (
    {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
)


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool) -> Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped, **_UNEVALUATED)
    except (TypeError, ValueError):  # some built-ins have none, such as `str`
        return None


def apparent_signature(function: Callable[..., Any]) -> Signature | None:
    """Its own parameters. Only a wrapper with `*args` or `**kwargs` stands for what it wraps."""
    own = signature_of(function, follow_wrapped=False)
    if own is not None and not any(map(is_variadic, own.parameters.values())):
        return own
    return signature_of(function, follow_wrapped=True)


def is_variadic(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def positional_names(signature: Signature) -> list[str]:
    kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return [each.name for each in signature.parameters.values() if each.kind in kinds]


def why_not(signature: Signature, positional: int, keywords: Iterable[str]) -> str | None:
    """Why a call with that many positional arguments and these keywords would not fit."""
    try:
        signature.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def is_async(function: object) -> bool:
    """Whether a call gives something to await. A sync wrapper may finish the coroutine itself."""
    if isinstance(function, partial) and is_async(function.func):
        return True
    if inspect.iscoroutinefunction(body_of(function)) or inspect.iscoroutinefunction(function):
        return True
    # Before Python 3.12, libraries mark a function in a way that only asyncio reads. `wraps` copies
    # that mark, so one that the wrapped function has too says nothing about the wrapper.
    return (
        sys.version_info < (3, 12)
        and asyncio.iscoroutinefunction(function)
        and not hasattr(getattr(function, "__wrapped__", None), "_is_coroutine")
    )


def body_of(function: Any) -> Any:
    """An object's async `__call__`, or else the callable itself."""
    has_one = callable(function) and inspect.iscoroutinefunction(type(function).__call__)
    return type(function).__call__ if has_one else function


def layers(function: Any) -> list[Any]:
    """The callable, and then each one that it wraps. The last one does the work."""
    found = [function]
    while True:
        outer = found[-1]
        inner = outer.func if isinstance(outer, partial) else getattr(outer, "__wrapped__", None)
        if inner is None or any(inner is each for each in found):
            return found
        found.append(inner)


def label_of(function: Callable[..., Any]) -> str:
    """Text that tells the function from others, and is the same each time its `def` runs.

    A decorator without `wraps` gives all its functions one name, so those that it holds count too.
    """
    found = [layers(function)[-1]]
    for each in found:
        for cell in getattr(each, "__closure__", None) or ():
            with suppress(ValueError):  # the cell is still empty
                if type(inner := cell.cell_contents) is FunctionType and inner not in found:
                    found.append(inner)
    return ", around ".join(map(_place_of, found))


def bound_data(function: Callable[..., Any]) -> list[object]:
    """The text and numbers that a `partial` adds, as in `partial(post, "/charges")`."""
    partials = [each for each in layers(function) if isinstance(each, partial)]
    values = (value for each in partials for value in (*each.args, *each.keywords.values()))
    return [each for each in values if isinstance(each, (str, bytes, Number, Enum))]


def _place_of(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    if (code := getattr(named, "__code__", None)) is None:
        return f"{named.__qualname__} in {getattr(named, '__module__', None)}"
    line = f":{code.co_firstlineno}" if named.__name__ == "<lambda>" else ""
    return f"{named.__qualname__} in {code.co_filename}{line}"  # a script has two module names


def return_type(function: Callable[..., Any]) -> Any:
    """A `NameError` means that the annotation names something which is not defined yet."""
    inner = body_of(inspect.unwrap(function))
    # The parameters' annotations are left alone: they may name what only a type checker imports.
    annotation = get_annotations(inner, format=Format.FORWARDREF).get("return", Any)
    only_return = SimpleNamespace(__annotations__={"return": annotation})
    names = getattr(inner, "__globals__", {})
    result = typing.get_type_hints(only_return, names, include_extras=True)["return"]
    # A plain `def` that is marked as a coroutine function declares what it gives to be awaited.
    if is_async(function) and typing.get_origin(result) in (Awaitable, Coroutine):
        *_, result = Any, *typing.get_args(result)
    return NoneType if result is None else result


def underlying_type(cls: Any) -> Any:
    """The type behind any `Annotated` and `NewType`."""
    if typing.get_origin(cls) is typing.Annotated:
        return underlying_type(cls.__origin__)
    return underlying_type(cls.__supertype__) if isinstance(cls, typing.NewType) else cls


def field_names(cls: Any) -> list[str] | None:
    """Those of a dataclass, an attrs class or a pydantic model, and None for any other class."""
    if dataclasses.is_dataclass(cls):
        return [each.name for each in dataclasses.fields(cls)]
    if is_model(cls):  # this leaves out private attributes, such as an SDK's request id
        return list(cls.model_fields)
    return [each.name for each in attrs.fields(cls)] if attrs.has(cls) else None


def is_model(cls: Any) -> bool:
    """Whether this is a pydantic model. A program that has one has imported pydantic itself."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and isinstance(cls, type) and base in cls.__mro__[1:]
