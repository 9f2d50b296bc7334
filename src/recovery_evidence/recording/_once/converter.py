"""The cattrs converter that `once` uses when it is given none.

Journals hold what it has written, so a type's form can be added here and never changed.
"""

import json
import typing
from collections.abc import Callable, Mapping
from datetime import timedelta
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache, partial
from itertools import product
from types import NoneType, UnionType
from typing import Any, NoReturn
from uuid import UUID

import cattrs
import cattrs.preconf.json
from typing_extensions import TypeAliasType

from ... import wire
from ..._util.checks import wrong_type
from .comparison import is_same
from .introspection import is_model, underlying_type
from .misfits import ExplainedMisfitError, unless_it_misfits
from .unions import dump_union, load_union, names_its_member

Converter = cattrs.BaseConverter

JSON_SCALARS = (str, int, float, bool, NoneType)
_TIMEDELTA_DIGITS = Context(prec=20)  # of the longest one, in microseconds


@cache
def default_converter(*, is_exact: bool) -> Converter:
    """cattrs for JSON, but without coercion: by default it reads "false" as True.

    The exact one writes every receipt and reads it back. The other reads text of unknown form, as
    release 0.3 did: it takes 1 for 1.0, and leaves most unions to cattrs.
    """
    converter = cattrs.preconf.json.make_converter(structure_fallback_factory=_unsupported)
    for cls in (bool, int, str):
        converter.register_structure_hook(cls, partial(_exactly, (cls,)))
    converter.register_structure_hook(NoneType, partial(_exactly, ()))
    load_float = _load_number if is_exact else partial(_exactly, (float, int))
    converter.register_structure_hook(float, load_float)
    converter.register_structure_hook_func(_has_number_keys, partial(_load_by_number, converter))
    for text_like in (Decimal, UUID):
        converter.register_unstructure_hook(text_like, str)
        converter.register_structure_hook(text_like, lambda text, cls: cls(_text(text)))
    converter.register_unstructure_hook(timedelta, _dump_timedelta)
    converter.register_structure_hook(timedelta, _load_timedelta)
    converter.register_unstructure_hook_factory(is_model, lambda cls: partial(_dump_model, cls))
    converter.register_structure_hook_func(is_model, partial(_load_model, converter))
    is_ours = partial(_is_union_with, _is_no_scalar if is_exact else _has_model_or_timedelta)
    converter.register_unstructure_hook_factory(
        is_ours, lambda union: partial(dump_union, converter, typing.get_args(union))
    )
    converter.register_structure_hook_func(
        is_ours, lambda data, union: load_union(converter, typing.get_args(union), data)
    )
    wire.configure_converter(converter)
    return converter


def _unsupported(cls: Any) -> NoReturn:
    raise cattrs.StructureHandlerNotFoundError("no hook", cls)


def _exactly(accepted: tuple[type, ...], value: Any, cls: type) -> Any:
    if type(value) is cls:
        return value
    if type(value) not in accepted:
        wrong_type("receipt", value, cls.__name__)
    return cls(value)


def _load_number(value: Any, cls: type) -> Any:
    """`return 0` is right under `-> float`, and has to replay as the int that it was."""
    return value if cls is float and type(value) is int else _exactly((float, int), value, cls)


def _text(value: Any) -> str:
    return str(_exactly((str,), value, str))


def _has_number_keys(cls: Any) -> bool:
    key = underlying_type(next(iter(typing.get_args(cls)), None))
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
    """Write the model in the first way that reads back the same.

    Names come first, since an alias may be for writing alone. A model with its own `__init__` needs
    the aliases. A default such as `fee: float = 0` keeps its type only if it is left out.
    """
    for exclude_defaults, by_alias in product((False, True), repeat=2):
        with unless_it_misfits():
            # pydantic's warnings would print values.
            options = {"by_alias": by_alias, "exclude_defaults": exclude_defaults}
            data = model.model_dump(mode="json", round_trip=True, warnings=False, **options)
            if is_same(model, _validate(data, cls)):
                return data
    raise ExplainedMisfitError("pydantic would not read it back as it is")


def _load_model(converter: Converter, data: Any, cls: Any) -> Any:
    if names_its_member(data):  # it was stored while the annotation was a union
        return load_union(converter, (cls,), data)
    return _validate(data, cls)


def _validate(data: Any, cls: Any) -> Any:
    """Read as JSON, since a strict model accepts a date's or a Decimal's text only from there."""
    return cls.model_validate_json(json.dumps(data), by_name=True, by_alias=True)


def is_union(cls: Any) -> bool:
    return typing.get_origin(cls) in (typing.Union, UnionType)


def is_alias(cls: Any) -> bool:
    """Whether a `type` statement made it. typing and typing_extensions each have such a class."""
    return isinstance(cls, (TypeAliasType, getattr(typing, "TypeAliasType", TypeAliasType)))


def _is_union_with(is_hard: Callable[[Any], bool], cls: Any) -> bool:
    """Every other union stays with cattrs, which also knows what to do with `Model | None`."""
    members = [each for each in typing.get_args(cls) if each is not NoneType]
    return is_union(cls) and len(members) > 1 and any(map(is_hard, members))


def _is_no_scalar(cls: Any) -> bool:
    return cls not in JSON_SCALARS


def _has_model_or_timedelta(cls: Any, aliases: tuple[Any, ...] = ()) -> bool:
    """`aliases` are those on the way here, since one may refer to itself."""
    if is_alias(cls):
        return cls not in aliases and _has_model_or_timedelta(cls.__value__, (*aliases, cls))
    inside = (_has_model_or_timedelta(each, aliases) for each in typing.get_args(cls))
    return is_model(cls) or cls is timedelta or any(inside)
