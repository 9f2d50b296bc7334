"""What `once` can learn about a function, or any other callable, without calling it."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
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


def _signature(function: Callable[..., Any], follow_wrapped: bool) -> Signature | None:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped, **_UNEVALUATED)
    except (TypeError, ValueError):  # some built-ins have none, such as `str`
        return None


def is_variadic(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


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
