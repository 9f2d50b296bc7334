"""Refusing a template that a decorator between `once` and the function could mislead.

A template matches a call's arguments to the function's parameters. If a decorator adds or keeps an
argument, they are off by one: "charge-{order}" is filled with the amount, and two orders of the
same amount share a name. What a decorator does cannot be seen, so these checks go by signatures.
"""

from collections.abc import Callable
from inspect import Signature
from typing import Any

from .functions import positional_names, renamed_by_wrapper, why_not
from .hooks import Shape

_REMEDY = "put that decorator above `once`, or give functions in place of the templates"


def check_no_argument_is_kept(function: Callable[..., Any]) -> None:
    """As by `wrapper(tenant, *args)`, around a function that has no `tenant`."""
    if (name := renamed_by_wrapper(function)) is not None:
        raise TypeError(
            f"once: a decorator under it takes {name!r} where the function does not, so a template "
            f"could be filled from the wrong arguments; {_REMEDY}"
        )


def check_no_argument_is_added(signature: Signature, in_templates: set[str], shape: Shape) -> None:
    """As by a decorator that passes a database session first, to a function with defaults."""
    names = [name for name in positional_names(signature) if name not in ("self", "cls")]
    if not names or names[0] in in_templates:  # a template shows that the caller gives that one
        return
    unsure = [name for name in names if name in in_templates and name not in shape.keywords]
    if unsure and why_not(signature, shape.positional + 1, shape.keywords) is None:
        raise TypeError(
            f"once: cannot tell which argument is {unsure[0]!r}, since a decorator under it may "
            f"supply {names[0]!r}; {_REMEDY}. If it supplies nothing, pass {unsure[0]!r} by keyword"
        )
