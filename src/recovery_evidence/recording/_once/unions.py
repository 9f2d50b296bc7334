"""Storing a union whose members JSON alone would not tell apart.

A value is stored in its own member's form, so a receipt still replays when the annotation gains
another member. Where two members would read that form equally well, as `Paid(id)` and
`Refunded(id)` do, it is wrapped together with its member's name. A receipt is never guessed at.
"""

import json
import typing
from collections.abc import Iterable
from types import UnionType
from typing import Any

import cattrs

from .comparison import is_same
from .misfits import ExplainedMisfitError, unless_it_misfits

_MEMBER, _VALUE = "__member__", "value"


def dump_union(converter: cattrs.BaseConverter, members: tuple[Any, ...], value: Any) -> Any:
    # Its own class goes first, since `float` would take the int 1 as well.
    own: Any = type(value)
    for member in sorted(members, key=lambda each: (typing.get_origin(each) or each) is not own):
        with unless_it_misfits():
            data = _written_as(member, converter, value)
            if is_same(value, converter.structure(data, member)):
                readings = _best_readings(converter, members, data)
                is_clear = readings and all(is_same(value, each) for each in readings)
                if is_clear and not names_its_member(data):
                    return data
                return {_MEMBER: _name_of(member), _VALUE: data}
    raise ExplainedMisfitError("it would not come back as any member of the union")


def load_union(converter: cattrs.BaseConverter, members: tuple[Any, ...], data: Any) -> Any:
    if names_its_member(data):
        members = tuple(each for each in members if _name_of(each) == data[_MEMBER])
        data = data[_VALUE]
    readings = _best_readings(converter, members, data)
    if not readings or not all(_is_equal(readings[0], each) for each in readings[1:]):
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
            if _is_equal(data, written):
                exact.append(value)
            elif _keeps_all_of(data, written):
                loose.append(value)
    return exact or loose


def _written_as(member: Any, converter: cattrs.BaseConverter, value: Any) -> Any:
    """The data as a receipt gives it back. Only JSON turns an int key or a `StrEnum` into text."""
    return json.loads(json.dumps(converter.unstructure(value, unstructure_as=member)))


def _is_equal(one: Any, other: Any) -> bool:
    """Equal, but for a list in place of a tuple, a NaN, or a class that does not compare."""
    if type(one) in (list, tuple) and type(other) in (list, tuple):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    return bool(one == other) or is_same(one, other)


def _keeps_all_of(data: Any, written: Any) -> bool:
    """A model whose fields all have defaults accepts any object, by ignoring what is in it."""
    if isinstance(data, dict):
        return isinstance(written, dict) and all(
            key in written and _keeps_all_of(data[key], written[key]) for key in data
        )
    if isinstance(data, list):
        return isinstance(written, list) and all(map(_keeps_all_of, data, written))
    return not isinstance(written, dict | list)


def _name_of(member: Any) -> str:
    """Such as "Paid" or "list[Paid]". It has no module, so that a class can move."""
    inside = typing.get_args(member)
    if typing.get_origin(member) is typing.Annotated:
        return _name_of(inside[0])
    if typing.get_origin(member) in (typing.Union, UnionType):
        return "|".join(sorted(map(_name_of, inside)))
    name = getattr(member, "__name__", "")
    return f"{name}[{','.join(map(_name_of, inside))}]" if inside else name
