"""Storing a union that has a pydantic model or a `timedelta` in it, which cattrs cannot tell apart.

A value is stored in its own member's form, so a receipt still replays when the annotation gains
another member. Where two members would read that form equally well, as `Paid(id)` and
`Refunded(id)` do, it is wrapped together with its member's name. A receipt is never guessed at.
"""

import json
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import UnionType
from typing import Any

import cattrs

from .likeness import is_alike
from .time_limits import unwrapped

_MEMBER, _VALUE = "__member__", "value"

_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def dump_union(converter: cattrs.BaseConverter, members: tuple[Any, ...], value: Any) -> Any:
    # Its own class goes first, since `float` would also take the int 1, and give back 1.0.
    for member in sorted(members, key=lambda each: not _is_class_of(value, each)):
        with unless_it_misfits():
            data = _written_as(member, converter, value)
            if is_alike(value, own := converter.structure(data, member)):
                readings = _best_readings(converter, members, data)
                agree = all(type(each) is type(own) and is_alike(each, own) for each in readings)
                if readings and agree and not names_its_member(data):
                    return data
                return {_MEMBER: _name_of(member), _VALUE: data}
    raise ValueError("it would not come back as any member of the union")


def load_union(converter: cattrs.BaseConverter, members: tuple[Any, ...], data: Any) -> Any:
    if names_its_member(data):
        members = tuple(each for each in members if _name_of(each) == data[_MEMBER])
        data = data[_VALUE]
    readings = _best_readings(converter, members, data)
    if not readings or not all(is_alike(readings[0], each) for each in readings[1:]):
        raise ValueError("receipt: expected the form of exactly one member of the union")
    return readings[0]


def names_its_member(data: Any) -> bool:
    return isinstance(data, dict) and data.keys() == {_MEMBER, _VALUE}


def _best_readings(converter: cattrs.BaseConverter, members: Iterable[Any], data: Any) -> list[Any]:
    """What the data means to the members that would write it just so, or else to any that fit."""
    exact, loose = [], []
    for member in members:
        with unless_it_misfits():
            value = converter.structure(data, member)
            written = _written_as(member, converter, value)
            if is_alike(data, written):
                exact.append(value)
            elif _keeps_all_of(data, written):
                loose.append(value)
    return exact or loose


def _written_as(member: Any, converter: cattrs.BaseConverter, value: Any) -> Any:
    """The data as a receipt gives it back. Only JSON turns an int key or a `StrEnum` into text."""
    return json.loads(json.dumps(converter.unstructure(value, unstructure_as=member)))


@contextmanager
def unless_it_misfits() -> Iterator[None]:
    """Drop what a member raises for data that is not its own.

    A queue's time limit has to pass, or it would make the right member look like a wrong one.
    """
    try:
        yield
    except Exception as error:
        inner = unwrapped(error)
        is_from_cattrs = type(inner) is Exception or type(inner).__module__ == "cattrs.errors"
        if not (is_from_cattrs or isinstance(inner, _MISFITS)):
            raise


def _keeps_all_of(data: Any, written: Any) -> bool:
    """A model whose fields all have defaults accepts any object, by ignoring what is in it."""
    if isinstance(data, dict):
        return isinstance(written, dict) and all(
            key in written and _keeps_all_of(data[key], written[key]) for key in data
        )
    if isinstance(data, list):
        return isinstance(written, list) and all(map(_keeps_all_of, data, written))
    return not isinstance(written, dict | list)


def _is_class_of(value: Any, member: Any) -> bool:
    return type(value) is (typing.get_origin(member) or member)


def _name_of(member: Any) -> str:
    """Such as "Paid" or "list[Paid]". It has no module, so that a class can move."""
    inside = typing.get_args(member)
    if typing.get_origin(member) is typing.Annotated:
        return _name_of(inside[0])
    if typing.get_origin(member) in (typing.Union, UnionType):
        return "|".join(sorted(map(_name_of, inside)))
    name = getattr(member, "__name__", "")
    return f"{name}[{','.join(map(_name_of, inside))}]" if inside else name
