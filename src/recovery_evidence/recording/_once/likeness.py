"""Whether a result that has been through a receipt is still the same result."""

import dataclasses
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import attrs


def is_model(cls: Any) -> bool:
    """Whether this is a pydantic model. A program that has one has imported pydantic itself."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and isinstance(cls, type) and base in cls.__mro__[1:]


def is_alike(one: Any, other: Any) -> bool:
    """Equal, but for a list in place of a tuple, a NaN, or a class that does not compare."""
    if one == other:
        return True
    if type(one) in (list, tuple) and type(other) in (list, tuple):
        return len(one) == len(other) and all(map(is_alike, one, other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_alike(one[key], other[key]) for key in one)
    if type(one) is not type(other):
        return False
    if isinstance(one, datetime):  # in an hour that the clocks repeat, no two zones compare equal
        return bool(one.isoformat() == other.isoformat())
    if is_model(type(one)):  # private attributes, such as an SDK's request id, are not stored
        fields = type(one).model_fields
        return is_alike(one.model_extra or {}, other.model_extra or {}) and all(
            is_alike(vars(one)[name], vars(other)[name]) for name in fields
        )
    if attrs.has(type(one)) or dataclasses.is_dataclass(one):
        fields = attrs.fields(type(one)) if attrs.has(type(one)) else dataclasses.fields(one)
        return all(is_alike(getattr(one, each.name), getattr(other, each.name)) for each in fields)
    return bool(one != one and other != other)
