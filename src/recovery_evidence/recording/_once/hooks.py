"""Fitting the arguments of one call to a hook: a `name`, `intent`, `find` or `void` function.

A hook that can take the arguments as the caller spelled them gets exactly those. Adding a default
there could change a name that is already stored. Any other hook gets the function's defaults that
it needs, and gets by position what the caller gave by keyword. No argument is ever dropped.
"""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any, NamedTuple

from .._recorder import logger
from .functions import apparent_signature, declared_signature, is_variadic

_Hook = Callable[..., Any]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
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
    problem = _why_not(wanted, leading + shape.positional, shape.keywords)
    if problem is None:
        return hook
    # A decorator on the hook may supply arguments of its own, so its true parameters are unknown.
    declared = declared_signature(hook)
    is_wrapped = declared is None or list(declared.parameters) != list(wanted.parameters)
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
    if function is not None and (mistake := _why_not(function, *shape)):
        complaint = mistake  # the call is at fault, and would not fit the function either
    raise TypeError(complaint)


def _adapt(
    hook: _Hook, wanted: Signature, leading: int, function: Signature, shape: Shape, may_move: bool
) -> _Hook | None:
    """Pass ever more of the function's parameters by position, until the hook fits."""
    ours, theirs = _positional(function), _positional(wanted)[leading:]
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
        if any(their != our and their in function.parameters for our, their in pairs):
            return None
        needed = {
            name: default
            for name, default in defaults.items()
            if name not in moved and _is_required(wanted.parameters.get(name))
        }
        if _why_not(wanted, leading + count, {*shape.keywords, *needed} - {*moved}) is None:
            return _stand_in(hook, moved, defaults, needed)
    return None


def _stand_in(
    hook: _Hook, moved: list[str], defaults: dict[str, Any], needed: dict[str, Any]
) -> _Hook:
    def call(*arguments: Any, **keywords: Any) -> Any:
        more = [keywords.pop(name) if name in keywords else defaults[name] for name in moved]
        return hook(*arguments, *more, **needed | keywords)

    return call


def _why_not(signature: Signature, positional: int, keywords: Iterable[str]) -> str | None:
    try:
        signature.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def _positional(signature: Signature) -> list[str]:
    return [each.name for each in signature.parameters.values() if each.kind in _POSITIONAL]


def _is_required(parameter: Parameter | None) -> bool:
    return (
        parameter is not None
        and parameter.default is Parameter.empty
        and not is_variadic(parameter)
    )


def _names_in_call(function: Signature | None, shape: Shape) -> list[str]:
    named = [] if function is None else _positional(function)[: shape.positional]
    unnamed = ["..."] if len(named) < shape.positional else []
    return [*named, *unnamed, *(f"{keyword}=" for keyword in shape.keywords)]
