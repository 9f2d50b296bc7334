"""The cattrs converter that `once` uses when it is given none.

Journals hold what it has written, so a type's form can be added here and never changed.
"""

import json
import typing
from collections.abc import Mapping
from datetime import timedelta
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, NoReturn
from uuid import UUID

import cattrs
import cattrs.preconf.json

from ... import wire
from ..._checks import wrong_type
from .likeness import is_alike_throughout, is_model
from .unions import dump_union, load_union, names_its_member, unless_it_misfits

Converter = cattrs.BaseConverter

_TIMEDELTA_DIGITS = Context(prec=20)  # of the longest one, in microseconds


@cache
def default_converter() -> Converter:
    """cattrs for JSON, but without coercion: by default it reads "false" as True."""
    converter = cattrs.preconf.json.make_converter(structure_fallback_factory=unsupported)
    for cls in (bool, int, str):
        converter.register_structure_hook(cls, partial(_exactly, (cls,)))
    converter.register_structure_hook(float, partial(_exactly, (float, int)))
    converter.register_structure_hook_func(_has_number_keys, partial(_load_by_number, converter))
    for text_like in (Decimal, UUID):
        converter.register_unstructure_hook(text_like, str)
        converter.register_structure_hook(text_like, lambda text, cls: cls(_text(text)))
    converter.register_unstructure_hook(timedelta, _dump_timedelta)
    converter.register_structure_hook(timedelta, _load_timedelta)
    converter.register_unstructure_hook_factory(is_model, lambda cls: partial(_dump_model, cls))
    converter.register_structure_hook_func(is_model, partial(_load_model, converter))
    converter.register_unstructure_hook_factory(
        _is_our_union, lambda union: partial(dump_union, converter, typing.get_args(union))
    )
    converter.register_structure_hook_func(
        _is_our_union, lambda data, union: load_union(converter, typing.get_args(union), data)
    )
    converter.register_structure_hook(NoneType, lambda data, _: _exactly_none(data))
    wire.configure_converter(converter)
    return converter


def unsupported(cls: Any) -> NoReturn:
    raise cattrs.StructureHandlerNotFoundError("no hook", cls)


def _exactly(accepted: tuple[type, ...], value: Any, cls: type) -> Any:
    if type(value) is cls:
        return value
    if type(value) not in accepted:
        wrong_type("receipt", value, cls.__name__)
    return cls(value)


def _exactly_none(value: Any) -> None:
    if value is not None:
        wrong_type("receipt", value, "None")


def _text(value: Any) -> str:
    return str(_exactly((str,), value, str))


def _has_number_keys(cls: Any) -> bool:
    key, *_ = typing.get_args(cls) or (None,)
    is_mapping = typing.get_origin(cls) in (dict, Mapping)
    return is_mapping and isinstance(key, type) and issubclass(key, (int, float))


def _load_by_number(converter: Converter, data: Any, cls: Any) -> Any:
    """JSON writes every key as text."""
    key_type, value_type = typing.get_args(cls)
    return {
        converter.structure(json.loads(key), key_type): converter.structure(value, value_type)
        for key, value in data.items()
    }


def _dump_timedelta(value: timedelta) -> str:
    """Seconds as text, like a `Decimal`. A float would round a long span's microseconds."""
    return str(Decimal(f"{value // timedelta.resolution}e-6"))


def _load_timedelta(seconds: Any, _: type) -> timedelta:
    # In a union, any text is tried here. An id such as "1e9999999" is a number that would take
    # minutes to write out, and `quantize` refuses it at once.
    rounded = Decimal(_text(seconds)).quantize(Decimal("1e-6"), context=_TIMEDELTA_DIGITS)
    return timedelta(microseconds=int(Fraction(rounded) * 1_000_000))


def _dump_model(cls: Any, model: Any) -> Any:
    """Fields go by name where that works, since an alias may be for writing alone.

    It does not for a model with an `__init__` of its own, which pydantic calls with the aliases.
    """
    if not is_model(type(model)):
        wrong_type("result", model, "a pydantic model")
    # pydantic's warnings would print values. One that does not fit is caught when it is read back.
    dump = partial(model.model_dump, mode="json", round_trip=True, warnings=False)
    for by_alias in (False, True):
        data = dump(by_alias=by_alias)
        with unless_it_misfits():
            if is_alike_throughout(model, _validate(data, cls)):
                return data
    raise ValueError("pydantic would not read this model back as it is")


def _load_model(converter: Converter, data: Any, cls: Any) -> Any:
    if names_its_member(data):  # it was stored while the annotation was a union
        return load_union(converter, (cls,), data)
    return _validate(data, cls)


def _validate(data: Any, cls: Any) -> Any:
    """Read as JSON, since a strict model accepts a date's or a Decimal's text only from there."""
    return cls.model_validate_json(json.dumps(data), by_name=True, by_alias=True)


def _is_our_union(cls: Any) -> bool:
    """Every other union stays with cattrs, which also knows what to do with `Model | None`."""
    if typing.get_origin(cls) not in (typing.Union, UnionType):
        return False
    members = [each for each in typing.get_args(cls) if each is not NoneType]
    return len(members) > 1 and any(map(mentions_model_or_timedelta, members))


def mentions_model_or_timedelta(cls: Any, aliases: tuple[Any, ...] = ()) -> bool:
    """`aliases` are the `type` statements on the way here, since one may refer to itself."""
    if type(cls).__name__ == "TypeAliasType":
        return cls not in aliases and mentions_model_or_timedelta(cls.__value__, (*aliases, cls))
    inside = (mentions_model_or_timedelta(each, aliases) for each in typing.get_args(cls))
    return is_model(cls) or cls is timedelta or any(inside)
