"""Fitting the arguments of one call to a hook: a `name`, `intent`, `find` or `void` function.

A hook that can take the arguments as the caller spelled them gets exactly those. Adding a default
there could change a name that is already stored. Any other hook gets the function's defaults that
it needs, and gets by position what the caller gave by keyword. No argument is ever dropped.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, NamedTuple

from .._recorder import logger
from .functions import apparent_signature, is_behind_wrapper, is_variadic, positional_names, why_not

_Hook = Callable[..., Any]

_LEADING = {"name": (), "intent": (), "find": ("snapshot",), "void": ("snapshot",)}


class Shape(NamedTuple):
    """How a call is spelled: the number of its positional arguments, and its keywords."""

    positional: int
    keywords: tuple[str, ...]


def fit(option: str, hook: _Hook, function: Signature | None, shape: Shape) -> _Hook:
    """The hook, or a stand-in for it, that takes a call of this shape.

    Raises `TypeError` if there is none, so that a lookup does not first fail after a real fault.
    """
    leading = len(_LEADING[option])
    wanted = apparent_signature(hook)
    if wanted is None:
        return hook
    problem = why_not(wanted, leading + shape.positional, shape.keywords)
    if problem is None:
        return hook
    # A decorator on the hook may supply arguments of its own, so its true parameters are unknown.
    is_wrapped = is_behind_wrapper(hook)
    if function is not None and (
        adapted := _adapt(hook, wanted, leading, function, shape, may_move=not is_wrapped)
    ):
        return adapted
    given = [*_LEADING[option], *_names_in_call(function, shape)]
    complaint = (
        f"{option}: a hook with the parameters ({', '.join(wanted.parameters)}) "
        f"cannot take the arguments ({', '.join(given)}): {problem}"
    )
    if is_wrapped:
        if leading:  # `name` and `intent` are about to be called, which settles it
            logger.warning("%s. It will fail, unless its decorator changes them", complaint)
        return hook
    if function is not None and (mistake := why_not(function, *shape)):
        raise TypeError(mistake)  # the call is at fault, and would not fit the function either
    if leading and function is not None and _takes_plainest_call(wanted, leading, function):
        # This hook does its job for other calls, and this call needs it only after a fault.
        logger.warning("%s. It will fail for calls like this one", complaint)
        return hook
    raise TypeError(complaint)


def _takes_plainest_call(wanted: Signature, leading: int, function: Signature) -> bool:
    """Whether the hook can take a call that leaves out every optional argument."""
    required = {name for name, each in function.parameters.items() if _is_required(each)}
    by_position = required.intersection(positional_names(function))
    return why_not(wanted, leading + len(by_position), required - by_position) is None


def _adapt(
    hook: _Hook, wanted: Signature, leading: int, function: Signature, shape: Shape, may_move: bool
) -> _Hook | None:
    """Pass ever more of the function's parameters by position, until the hook fits."""
    ours, theirs = positional_names(function), positional_names(wanted)[leading:]
    defaults = {
        each.name: each.default
        for each in function.parameters.values()
        if each.default is not Parameter.empty and each.name not in ours[: shape.positional]
    }
    for more in range(len(ours[shape.positional :]) + 1 if may_move else 1):
        count = shape.positional + more
        moved = ours[shape.positional : count]
        if any(each not in shape.keywords and each not in defaults for each in moved):
            return None
        # The hook's `region` must not get the function's `kind` just because both come second.
        pairs = zip(ours[:count], theirs, strict=False)
        renamed = {our: their for our, their in pairs if our != their}
        if any(their in function.parameters for their in renamed.values()):
            return None
        # Nor may its `prefix="charge"` get it, or one spelling of a call would have another name.
        if any(not _is_required(wanted.parameters[renamed[our]]) for our in renamed.keys() & moved):
            return None
        needed = {
            name: default
            for name, default in defaults.items()
            if name not in moved and _is_required(wanted.parameters.get(name))
        }
        if why_not(wanted, leading + count, {*shape.keywords, *needed} - {*moved}) is None:
            return _stand_in(hook, moved, defaults, needed)
    return None


def _stand_in(
    hook: _Hook, moved: list[str], defaults: dict[str, Any], needed: dict[str, Any]
) -> _Hook:
    def call(*arguments: Any, **keywords: Any) -> Any:
        more = [keywords.pop(name) if name in keywords else defaults[name] for name in moved]
        return hook(*arguments, *more, **needed | keywords)

    return call


def _is_required(parameter: Parameter | None) -> bool:
    return (
        parameter is not None
        and parameter.default is Parameter.empty
        and not is_variadic(parameter)
    )


def _names_in_call(function: Signature | None, shape: Shape) -> list[str]:
    named = [] if function is None else positional_names(function)[: shape.positional]
    unnamed = ["..."] if len(named) < shape.positional else []
    return [*named, *unnamed, *(f"{keyword}=" for keyword in shape.keywords)]
