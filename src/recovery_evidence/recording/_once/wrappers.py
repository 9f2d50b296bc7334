"""Refusing a template that a decorator between `once` and the function could mislead.

A template matches a call's arguments to the function's parameters. If a decorator adds or keeps an
argument, they are off by one: "charge-{order}" is filled with the amount, and two orders of the
same amount share a name. What a decorator does cannot be seen, so these checks go by signatures.
"""

from collections.abc import Callable, Collection
from functools import partial
from inspect import Signature
from types import FunctionType, MethodType
from typing import Any

from .introspection import is_variadic, layers, positional_names, signature_of, why_not

_REMEDY = "put that decorator above `once`, or give functions in place of the templates"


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
