"""Refusing a return annotation whose values would not replay, before any work is done."""

import dataclasses
import typing
from collections import abc, deque
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin
from uuid import UUID

import attrs
import cattrs
from typing_extensions import is_typeddict

from .converter import JSON_SCALARS, is_alias, is_union
from .introspection import apparent_signature, field_names, is_model, underlying_type, why_not
from .misfits import unless_it_misfits

_CONTAINERS = (list, tuple, set, frozenset, deque, dict, abc.Mapping)
_WRITTEN_AS_TEXT = (bytes, date, datetime, timedelta, Decimal, Path, UUID)


def check_storable(result: Any, converter: cattrs.BaseConverter, *, is_ours: bool) -> None:
    """Of the caller's own converter we ask only that it has a hook for the whole."""
    seen: list[tuple[Any, bool]] = []
    waiting = [(result, False)]  # each type, and whether it is inside a pydantic model
    while waiting:
        seen.append(waiting.pop())
        cls, in_model = seen[-1]
        # A field such as `list[T]` has a hook only as a part of its generic class.
        is_open = cls is not result and get_origin(cls) and getattr(cls, "__parameters__", ())
        problem = None if in_model or is_open else _why_no_hook(cls, converter)
        if is_ours:
            cls = underlying_type(cls)
            problem = _why_not_exact(cls, in_model=in_model) or problem
        if problem is not None:
            raise TypeError(f"once: cannot store a result of type {result!r}: {cls!r} {problem}")
        parts = [(each, in_model or is_model(cls)) for each in _parts_of(cls)] if is_ours else []
        waiting += [each for each in parts if each not in seen]


def _why_no_hook(cls: Any, converter: cattrs.BaseConverter) -> str | None:
    with unless_it_misfits():
        if converter.get_structure_hook(cls) is not cattrs.fns.raise_error:
            return None
    return "has no hook in cattrs; pass a `converter` that has one"


def _why_not_exact(cls: Any, *, in_model: bool) -> str | None:
    origin, members = get_origin(cls) or cls, [underlying_type(each) for each in get_args(cls)]
    if not all(type(each) in JSON_SCALARS for each in _choices(cls)):
        return "has a value that is not text, a number, a bool or None"
    if hasattr(origin, "get_secret_value"):
        return "is a secret, and anyone who can read the journal can read a receipt"
    if origin in (abc.Iterable, abc.Iterator, abc.Generator):
        return "would be used up by storing it"
    if is_model(cls) and any(it.exclude and it.is_required() for it in cls.model_fields.values()):
        return "excludes a field that it requires"
    if not set(_factories_of_unstored_fields(origin)) <= {None, *_CONTAINERS}:
        return "has a field that is not stored, and whose factory could give a replay another value"
    if in_model:
        is_blurred = (
            is_union(cls) and str in members and any(it in members for it in _WRITTEN_AS_TEXT)
        )
        return "would always come back from pydantic as a str" if is_blurred else None
    if isinstance(cls, (str, typing.ForwardRef)):
        return "is a name in quotes, as in an alias that refers to itself; use a class"
    if isinstance(origin, type) and dataclasses.is_dataclass(origin):
        fields, init = dataclasses.fields(origin), apparent_signature(origin)
        if init and why_not(init, 0, [each.name for each in fields if each.init]):
            return "cannot be made from its fields, as when one has an alias"
    if _is_container(origin) and origin not in _CONTAINERS:
        return "could come back as another kind of container; use a list, tuple, set or dict"
    if origin in (dict, abc.Mapping) and members and not _is_key(members[0]):
        return "has keys that would not come back from JSON, where each key is text"
    return None


def _factories_of_unstored_fields(cls: Any) -> list[Any]:
    """With today's date as such a default, a receipt would read back the same only for a day."""
    if is_model(cls):
        return [each.default_factory for each in cls.model_fields.values() if each.exclude]
    if attrs.has(cls):
        defaults = [each.default for each in attrs.fields(cls) if not each.init]
        return [each.factory for each in defaults if getattr(each, "takes_self", None) is False]
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    factories = [each.default_factory for each in fields if not each.init]
    return [each for each in factories if each is not dataclasses.MISSING]


def _parts_of(cls: Any) -> list[Any]:
    origin = get_origin(cls) or cls
    parts = [] if origin is typing.Literal else list(get_args(cls))
    if is_alias(origin):
        parts.append(origin.__value__)
    elif is_model(origin):
        parts += [each.annotation for each in origin.model_fields.values()]
    elif attrs.has(origin):  # cattrs has resolved these types while it made its hook
        parts += [each.type or Any for each in attrs.fields(origin)]
    elif _is_record(origin):
        hints = typing.get_type_hints(origin)
        parts += [hints[name] for name in field_names(origin) or hints]
    return [it for it in parts if it not in (NoneType, ...) and not isinstance(it, typing.TypeVar)]


def _choices(cls: Any) -> list[Any]:
    """What the members of an `Enum` or a `Literal` are written as. Other types have none."""
    if isinstance(cls, type(Enum)):
        return [each.value for each in cls.__members__.values()]
    members = get_args(cls) if get_origin(cls) is typing.Literal else ()
    return [each.value if isinstance(each, Enum) else each for each in members]


def _is_record(cls: Any) -> bool:
    is_named_tuple = isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")
    return field_names(cls) is not None or is_named_tuple or is_typeddict(cls)


def _is_container(cls: Any) -> bool:
    is_iterable = isinstance(cls, type) and issubclass(cls, abc.Iterable)
    return is_iterable and not issubclass(cls, (str, bytes, Enum)) and not _is_record(cls)


def _is_key(cls: Any) -> bool:
    if isinstance(cls, type) and issubclass(cls, (int, float)):
        return True
    if choices := _choices(cls):
        return all(type(each) is str for each in choices)
    return not (get_args(cls) or _is_record(cls) or _is_container(cls) or cls is NoneType)
