"""What `once` can learn about a function, or any other callable, without calling it."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial
from inspect import Parameter, Signature
from types import FunctionType, MethodType
from typing import Any

from typing_extensions import Format

# From Python 3.14, `signature` evaluates annotations, which may name what only a checker imports.
_UNEVALUATED: dict[str, Any] = (
    {"annotation_format": Format.FORWARDREF} if sys.version_info >= (3, 14) else {}
)


def declared_signature(function: Callable[..., Any]) -> Signature | None:
    """The parameters that the callable itself declares, or None if it does not tell."""
    return _signature(function, follow_wrapped=False)


def apparent_signature(function: Callable[..., Any]) -> Signature | None:
    """The same, except that a wrapper with `*args` or `**kwargs` stands for what it wraps."""
    declared = declared_signature(function)
    if declared is not None and not any(map(is_variadic, declared.parameters.values())):
        return declared
    return _signature(function, follow_wrapped=True)


def is_behind_wrapper(function: Callable[..., Any]) -> bool:
    """Whether its apparent signature is another function's, which may get other arguments."""
    for layer in layers(function)[:-1]:
        if not isinstance(layer, (partial, staticmethod)):
            # Some wrappers, such as wrapt's, declare the signature of what they wrap as their own.
            is_plain = type(layer.__func__ if type(layer) is MethodType else layer) is FunctionType
            declared = declared_signature(layer) if is_plain else None
            if declared is None or hasattr(layer, "__signature__"):
                return True
            return any(map(is_variadic, declared.parameters.values()))
    return False


def renamed_by_wrapper(function: Callable[..., Any]) -> str | None:
    """A wrapper's own positional parameter, if the function under it has another in that place."""
    for layer in layers(function)[:-1]:
        own, under = declared_signature(layer), _signature(layer, follow_wrapped=True)
        if own is not None and under is not None:
            for place, name in enumerate(positional_names(own)):
                if name not in positional_names(under)[place : place + 1]:
                    return name
    return None


def _signature(function: Callable[..., Any], follow_wrapped: bool) -> Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped, **_UNEVALUATED)
    except (TypeError, ValueError):  # some built-ins have none, such as `str`
        return None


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
    """Whether a call is declared to give something to await.

    That an async function is somewhere under a wrapper says nothing, since the wrapper may run it
    to its end with `asyncio.run`.
    """
    if isinstance(function, partial) and is_async(function.func):
        return True
    if inspect.iscoroutinefunction(function) or has_async_call(function):
        return True
    # Before Python 3.12, libraries mark a function in a way that only asyncio reads. `wraps` copies
    # that mark, so one that the wrapped function has too says nothing about the wrapper.
    return (
        sys.version_info < (3, 12)
        and asyncio.iscoroutinefunction(function)
        and not hasattr(getattr(function, "__wrapped__", None), "_is_coroutine")
    )


def has_async_call(function: object) -> bool:
    return callable(function) and inspect.iscoroutinefunction(type(function).__call__)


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
    """Text that tells the function from others, and is the same each time its `def` runs."""
    innermost = layers(function)[-1]
    named = innermost if hasattr(innermost, "__qualname__") else type(innermost)
    label = f"{getattr(named, '__module__', None)}.{named.__qualname__}"
    if label.endswith("<lambda>") and inspect.isfunction(named):
        return f"{label} at line {named.__code__.co_firstlineno}"
    return label
