"""Whether a result that has been through a receipt is still the same, in every field and type."""

from collections import deque
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any

from .introspection import field_names, is_model


def is_same(one: Any, other: Any) -> bool:
    """`==` is asked only of a value without parts. A class may leave a field out of its `==`."""
    cls: Any = type(one)
    if cls is not type(other) and _generic_model(cls) is not _generic_model(type(other)):
        return False
    if cls in (str, int, bool, NoneType) or isinstance(one, Enum):
        return bool(one == other)
    if (names := field_names(cls)) is not None:
        has_same_extras = not is_model(cls) or is_same(one.model_extra, other.model_extra)
        return has_same_extras and all(
            is_same(getattr(one, it), getattr(other, it)) for it in names
        )
    if isinstance(one, (list, tuple, deque)):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, (set, frozenset)):
        return is_same(dict.fromkeys(one), dict.fromkeys(other))
    if isinstance(one, Mapping):
        items = {key: (key, value) for key, value in other.items()}
        return len(one) == len(other) and all(is_same(it, items.get(it[0])) for it in one.items())
    if isinstance(one, (float, Decimal)):  # a NaN does not equal itself, and 1.0 equals 1.00
        return repr(one) == repr(other)
    if isinstance(one, datetime):  # in an hour that the clocks repeat, no two zones compare equal
        return bool(one.isoformat() == other.isoformat())
    if cls.__eq__ is object.__eq__:  # only the caller's own converter can store such a class
        return is_same(one.__getstate__(), other.__getstate__())
    return bool(one == other)


def _generic_model(cls: Any) -> Any:
    """pydantic makes `Page[Charge]` a class of its own. As with a list, its type is `Page`."""
    return (is_model(cls) and cls.__pydantic_generic_metadata__["origin"]) or cls
