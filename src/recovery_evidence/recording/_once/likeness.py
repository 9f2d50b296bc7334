"""Whether a result that has been through a receipt is still the same result."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import attrs


def is_model(cls: Any) -> bool:
    """Whether this is a pydantic model. A program that has one has imported pydantic itself."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and isinstance(cls, type) and base in cls.__mro__[1:]


def is_alike(one: Any, other: Any) -> bool:
    """Equal, but for a list in place of a tuple, a NaN, or a class that does not compare."""
    return bool(one == other or _has_alike_parts(one, other, is_alike))


def is_alike_throughout(one: Any, other: Any) -> bool:
    """The same, without taking the word of anything that has parts.

    A model that compares by its id alone would equal a copy in which a secret has been masked.
    """
    verdict = _has_alike_parts(one, other, is_alike_throughout)
    return bool(one == other) if verdict is None else verdict


def _has_alike_parts(one: Any, other: Any, alike: Callable[[Any, Any], bool]) -> bool | None:
    """None if only `==` can tell."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(alike(one[key], other[key]) for key in one)
    cls = type(one)
    is_plain = cls in (list, tuple) and type(other) in (list, tuple)
    if is_plain or (cls is type(other) and isinstance(one, (tuple, deque))):
        return len(one) == len(other) and all(map(alike, one, other))
    if cls is not type(other):
        return None
    if is_model(cls):  # private attributes, such as an SDK's request id, are not stored
        return alike(one.model_extra or {}, other.model_extra or {}) and all(
            alike(vars(one)[name], vars(other)[name]) for name in cls.model_fields
        )
    if attrs.has(cls) or dataclasses.is_dataclass(one):
        fields = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(one)
        return all(alike(getattr(one, each.name), getattr(other, each.name)) for each in fields)
    if isinstance(one, datetime):  # in an hour that the clocks repeat, no two zones compare equal
        return one.isoformat() == other.isoformat() or None
    return bool(one != one and other != other) or None
