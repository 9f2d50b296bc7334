"""How a function's result becomes a receipt and comes back. Its return annotation decides."""

import dataclasses
import inspect
import itertools
import json
import operator
import typing
from collections.abc import Callable, Mapping
from datetime import datetime
from decimal import Decimal
from functools import cache, partial
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

import attrs
import cattrs
import cattrs.preconf.json
from typing_extensions import Format, get_annotations

from ... import wire
from ..._bounds import MAX_RECEIPT_CHARS
from ..._checks import check_text, wrong_type

Converter = cattrs.BaseConverter

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Form(NamedTuple):
    """Either function may raise any `Exception` for a value or a receipt that does not fit."""

    dump: Callable[[Any], str | None]
    load: Callable[[str | None], Any]


def form_of(function: Callable[..., Any], converter: Converter | None) -> Form:
    """A `NameError` means that the annotation names something which is not defined yet."""
    result = _return_type(function)
    if result is NoneType:
        return Form(lambda _: None, lambda _: None)
    if result is str:
        return Form(_as_text, _as_text)
    is_alike = operator.eq if result is Any else None if converter else _is_alike
    needed = [result] if converter else _with_members(result)  # theirs may take a union whole
    converter = converter or _default_converter()
    try:
        for each in needed:
            if converter.get_structure_hook(each) is cattrs.fns.raise_error:
                _unsupported(each)
    except cattrs.StructureHandlerNotFoundError as error:
        raise TypeError(
            f"once: cannot store a result of type {result!r}, as cattrs has no hook for "
            f"{error.type_!r}; pass a `converter` that has one"
        ) from None
    return Form(partial(_dump, converter, result, is_alike), partial(_load, converter, result))


def _with_members(cls: Any) -> list[Any]:
    """cattrs looks up the hooks for the members of a union, a tuple or a set only as it reads."""
    origin, members = typing.get_origin(cls), typing.get_args(cls)
    if origin is typing.Literal:
        return [cls]
    if origin is typing.Annotated:
        return _with_members(members[0])
    inner = (_with_members(each) for each in members if each not in (NoneType, ...))
    return [cls, *itertools.chain.from_iterable(inner)]


def _return_type(function: Callable[..., Any]) -> Any:
    # The parameters' annotations are left alone: they may name what only a type checker imports.
    function = inspect.unwrap(function)
    annotation = get_annotations(function, format=Format.FORWARDREF).get("return", Any)
    only_return = SimpleNamespace(__annotations__={"return": annotation})
    names = getattr(function, "__globals__", {})
    return typing.get_type_hints(only_return, names, include_extras=True)["return"]


def _as_text(value: Any) -> str:
    check_text("result", value, MAX_RECEIPT_CHARS)
    text: str = value
    return text


def _dump(
    converter: Converter, result: Any, is_alike: Callable[[Any, Any], bool] | None, value: Any
) -> str:
    """cattrs reads by the annotation. A subclass would come back as its base, and an object in
    the place of `Any` as a dict. What a caller's own hooks give back is the caller's affair.
    """
    receipt = _as_text(_to_json(converter.unstructure(value, unstructure_as=result)))
    replayed = _load(converter, result, receipt)
    if is_alike is not None and not is_alike(value, replayed):
        raise ValueError("it would come back as something else: annotate its exact type")
    return receipt


def _is_alike(one: Any, other: Any) -> bool:
    """Equal, but for a list in place of a tuple, a NaN, or a class that does not compare."""
    if one == other:
        return True
    if type(one) in (list, tuple) and type(other) in (list, tuple):
        return len(one) == len(other) and all(map(_is_alike, one, other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_alike(one[key], other[key]) for key in one)
    if type(one) is not type(other):
        return False
    if isinstance(one, datetime):  # in an hour that the clocks repeat, no two zones compare equal
        return bool(one.isoformat() == other.isoformat())
    if attrs.has(type(one)) or dataclasses.is_dataclass(one):
        fields = attrs.fields(type(one)) if attrs.has(type(one)) else dataclasses.fields(one)
        return all(_is_alike(getattr(one, each.name), getattr(other, each.name)) for each in fields)
    return bool(one != one and other != other)


def _load(converter: Converter, result: Any, receipt: str | None) -> Any:
    data = json.loads(_as_text(receipt))
    value = converter.structure(data, result)
    # cattrs would read any text or mapping as a list, by iterating over it.
    if type(value) in (list, tuple, set, frozenset) and type(data) is not list:
        wrong_type("receipt", data, "a JSON array")
    return value


@cache
def _default_converter() -> Converter:
    """cattrs for JSON, but without coercion: by default it reads "false" as True."""
    converter = cattrs.preconf.json.make_converter(structure_fallback_factory=_unsupported)
    for cls in (bool, int, str):
        converter.register_structure_hook(cls, partial(_exactly, (cls,)))
    converter.register_structure_hook(float, partial(_exactly, (float, int)))
    converter.register_structure_hook_func(_has_number_keys, partial(_load_by_number, converter))
    for text_like in (Decimal, UUID):
        converter.register_unstructure_hook(text_like, str)
        converter.register_structure_hook(text_like, lambda text, cls: cls(_as_text(text)))
    wire.configure_converter(converter)
    return converter


def _exactly(accepted: tuple[type, ...], value: Any, cls: type) -> Any:
    if type(value) not in accepted:
        wrong_type("receipt", value, cls.__name__)
    return cls(value)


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


def _unsupported(cls: Any) -> NoReturn:
    raise cattrs.StructureHandlerNotFoundError("no hook", cls)
