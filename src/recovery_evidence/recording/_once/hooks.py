"""Checking that a hook takes the function's parameters: a `name`, `intent`, `find` or `void`.

A hook gets the arguments as the caller spelled them, and the function's default for a parameter
that it would otherwise lack. Any further default could change a name that is already stored.
"""

from collections.abc import Callable, Collection
from functools import partial
from inspect import Parameter
from typing import Any

from .introspection import apparent_signature, positional_names, why_not
from .wrappers import is_behind_wrapper

_Function = Callable[..., Any]


def checked_hook(
    option: str, hook: _Function, function: _Function, positional: int, keywords: Collection[str]
) -> _Function:
    """The hook for a call with these arguments. A lookup must not first fail after a real fault."""
    takes, gives = apparent_signature(hook), apparent_signature(function)
    if takes is None:
        return hook
    snapshot = ["snapshot"] if option in ("find", "void") else []
    parameters = gives.parameters if gives else {}
    by_position = positional_names(gives)[:positional] if gives else []
    required = {name for name, each in takes.parameters.items() if each.default is Parameter.empty}
    count, defaults = len(snapshot) + positional, {}
    if why_not(takes, count, keywords):
        left_out = (required & parameters.keys()) - {*by_position, *keywords}
        defaults = {name: parameters[name].default for name in left_out}
    problem = why_not(takes, count, [*keywords, *defaults])
    if not is_behind_wrapper(function):
        for ours, its in zip(by_position, positional_names(takes)[len(snapshot) :], strict=False):
            if its != ours and its in parameters:
                problem = f"its {its!r} would get the function's {ours!r}"
    if problem is not None:
        expected, got = ", ".join([*snapshot, *parameters]), ", ".join(takes.parameters)
        raise TypeError(f"{option}: expected the parameters ({expected}), got ({got}): {problem}")
    for name, default in defaults.items():
        if default is Parameter.empty:
            raise TypeError(f"missing a required argument: {name!r}")
    return partial(hook, **defaults) if defaults else hook
