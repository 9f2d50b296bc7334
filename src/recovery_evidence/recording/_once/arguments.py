"""Refusing a call whose name leaves out some of its data, when `once` was given no `intent`.

Under "refund-{order}", a refund of 900 would otherwise get the stored result of a refund of 100.
"""

from collections.abc import Mapping, MappingView, Sequence, Set
from datetime import date, time, timedelta
from enum import Enum
from inspect import BoundArguments, Parameter
from numbers import Number
from uuid import UUID

from .introspection import field_names

# Text and bytes are sequences. `Container` would be too wide, since a database session is one.
_DATA = (Sequence, Number, Mapping, MappingView, Set, date, time, timedelta, UUID, Enum)


def check_no_data_is_left_out(call: BoundArguments, in_name: set[str]) -> None:
    for name, value in call.arguments.items():
        if name in in_name or name in ("self", "cls"):
            continue
        kind = call.signature.parameters[name].kind
        values = value if kind is Parameter.VAR_POSITIONAL else [value]
        if any(map(_is_data, value.values() if kind is Parameter.VAR_KEYWORD else values)):
            raise TypeError(
                f"once: the name leaves out {name!r}, so a call with another value would get this "
                f'call\'s result. Give an intent, such as `intent="{{{name}}}"`, or say with '
                "`intent=None` that the name alone identifies the work"
            )


def _is_data(value: object) -> bool:
    return issubclass(type(value), _DATA) or field_names(type(value)) is not None
