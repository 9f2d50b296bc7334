"""Checks that a call's arguments, the name's template and the hooks all fit the function."""

from collections.abc import Callable, Collection, Mapping, MappingView, Sequence, Set
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from inspect import BoundArguments, Parameter, Signature
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any
from uuid import UUID

from .introspection import (
    apparent_signature,
    field_names,
    is_variadic,
    layers,
    positional_names,
    signature_of,
    why_not,
)

_Function = Callable[..., Any]
_REMEDY = "put that decorator above `once`, or give functions in place of the templates"

# Text and bytes are sequences. `Container` would be too wide, since a database session is one.
_DATA = (Sequence, Number, Mapping, MappingView, Set, date, time, timedelta, UUID, Enum, PurePath)


def check_no_data_is_left_out(call: BoundArguments, in_name: set[str]) -> None:
    """Under "refund-{order}", a refund of 900 would get the stored result of a refund of 100."""
    for name, value in call.arguments.items():
        if name in in_name or name in ("self", "cls"):
            continue
        kind = call.signature.parameters[name].kind
        values = value if kind is Parameter.VAR_POSITIONAL else [value]
        if any(map(_is_data, value.values() if kind is Parameter.VAR_KEYWORD else values)):
            raise TypeError(
                f"once: the name leaves out {name!r}, so a call with another value would get this "
                f"call's result. Give an intent, such as {_intent_for(name, value)}, or say with "
                "`intent=None` that the name alone identifies the work"
            )


def _is_data(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, _DATA) or field_names(cls) is not None:
        return True
    # These are the models of pydantic 1 and msgspec, and pydantic's own types, such as a URL.
    is_model = hasattr(cls, "__fields__") or hasattr(cls, "__struct_fields__")
    return is_model or cls.__module__.partition(".")[0] in ("pydantic", "pydantic_core")


def _intent_for(name: str, value: object) -> str:
    if isinstance(value, (str, Number, UUID, Enum)) or type(value) is date:
        return f'`intent="{{{name}}}"`'
    if fields := field_names(type(value)):
        return f'a template of its fields, like `intent="{{{name}.{fields[0]}}}"`'
    return "a function of the arguments that returns an `intent_digest`"


def checked_hook(
    option: str, hook: _Function, function: _Function, positional: int, keywords: Collection[str]
) -> _Function:
    """The hook for a call with these arguments. A lookup must not first fail after a real fault.

    A hook gets the arguments as the caller spelled them, and the function's default for a parameter
    that it would otherwise lack. Any further default could change a name that is already stored.
    """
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


# A template matches a call's arguments to the function's parameters. If a decorator adds or keeps
# an argument, they are off by one: "charge-{order}" is filled with the amount, and two orders of
# the same amount share a name. What a decorator does cannot be seen, so we go by signatures.


def is_behind_wrapper(function: Callable[..., Any]) -> bool:
    """Whether its apparent signature is another function's, which may get other arguments."""
    for layer in layers(function)[:-1]:
        if not isinstance(layer, (partial, staticmethod)):
            # Some wrappers, such as wrapt's, declare the signature of what they wrap as their own.
            is_plain = type(layer.__func__ if type(layer) is MethodType else layer) is FunctionType
            own = signature_of(layer, follow_wrapped=False) if is_plain else None
            is_hidden = own is None or any(map(is_variadic, own.parameters.values()))
            return is_hidden or hasattr(layer, "__signature__")
    return False


def check_no_argument_is_kept(function: Callable[..., Any]) -> None:
    """As by `wrapper(tenant, *args)`, around a function that has no `tenant`."""
    for layer in layers(function)[:-1]:
        own, under = (signature_of(layer, follow_wrapped=each) for each in (False, True))
        if own is None or under is None:
            continue
        for place, name in enumerate(positional_names(own)):
            if name not in positional_names(under)[place : place + 1]:
                raise TypeError(
                    f"once: a decorator under it takes {name!r} where the function does not, so a "
                    f"template could be filled from the wrong arguments; {_REMEDY}"
                )


def check_no_argument_is_added(
    signature: Signature, in_templates: set[str], positional: int, keywords: Collection[str]
) -> None:
    """As by a decorator that passes a database session first, to a function with defaults."""
    names = [name for name in positional_names(signature) if name not in ("self", "cls")]
    if not names or names[0] in in_templates:  # a template shows that the caller gives that one
        return
    unsure = [name for name in names if name in in_templates and name not in keywords]
    if unsure and why_not(signature, positional + 1, keywords) is None:
        raise TypeError(
            f"once: cannot tell which argument is {unsure[0]!r}, since a decorator under it may "
            f"supply {names[0]!r}; {_REMEDY}. If it supplies nothing, pass {unsure[0]!r} by keyword"
        )
