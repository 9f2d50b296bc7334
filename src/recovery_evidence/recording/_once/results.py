"""How a function's result becomes a receipt and comes back. Its return annotation decides."""

import inspect
import itertools
import json
import operator
import typing
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

import cattrs
from typing_extensions import Format, get_annotations

from ..._bounds import MAX_RECEIPT_CHARS
from ..._checks import check_text, wrong_type
from .._core.model import Receipt
from .converter import Converter as Converter
from .converter import default_converter, mentions_model_or_timedelta, unsupported
from .functions import has_async_call, is_async
from .likeness import is_alike
from .unions import names_its_member

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().decode
_SEQUENCES = (list, tuple, set, frozenset)


class Form(NamedTuple):
    """Either function may raise any `Exception` for a value or a receipt that does not fit."""

    dump: Callable[[Any], Receipt | None]
    load: Callable[[Receipt | None], Any]


def form_of(function: Callable[..., Any], converter: Converter | None) -> Form:
    """A `NameError` means that the annotation names something which is not defined yet."""
    result = _return_type(function)
    if result is NoneType:
        return Form(lambda _: None, lambda _: None)
    if result is str:
        return Form(lambda text: Receipt(_as_text(text), "text"), _load_text)
    is_same = operator.eq if result is Any else None if converter else is_alike
    needed = [result] if converter else _with_members(result)  # theirs may take a union whole
    converter = converter or default_converter()
    try:
        for each in needed:
            if converter.get_structure_hook(each) is cattrs.fns.raise_error:
                unsupported(each)
    except cattrs.StructureHandlerNotFoundError as error:
        raise TypeError(
            f"once: cannot store a result of type {result!r}, as cattrs has no hook for "
            f"{error.type_!r}; pass a `converter` that has one"
        ) from None
    return Form(partial(_dump, converter, result, is_same), partial(_load, converter, result))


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
    is_awaited, function = is_async(function), inspect.unwrap(function)
    if has_async_call(function):
        function = type(function).__call__
    result = _return_annotation(function)
    # A plain `def` that is marked as a coroutine function declares what it gives to be awaited.
    if is_awaited and typing.get_origin(result) in (Awaitable, Coroutine):
        *_, result = Any, *typing.get_args(result)
    return NoneType if result is None else result


def _return_annotation(function: Callable[..., Any]) -> Any:
    # The parameters' annotations are left alone: they may name what only a type checker imports.
    annotation = get_annotations(function, format=Format.FORWARDREF).get("return", Any)
    only_return = SimpleNamespace(__annotations__={"return": annotation})
    names = getattr(function, "__globals__", {})
    return typing.get_type_hints(only_return, names, include_extras=True)["return"]


def _as_text(value: Any) -> str:
    check_text("result", value, MAX_RECEIPT_CHARS)
    text: str = value
    return text


def _dump(
    converter: Converter, result: Any, is_same: Callable[[Any, Any], bool] | None, value: Any
) -> Receipt:
    """cattrs reads by the annotation. A subclass would come back as its base, and an object in
    the place of `Any` as a dict. What a caller's own hooks give back is the caller's affair.
    """
    if hasattr(value, "__next__") and type(value).__module__ in ("builtins", "itertools"):
        raise ValueError("reading an iterator such as `map` would run it, and use it up")
    receipt = _as_text(_to_json(converter.unstructure(value, unstructure_as=result)))
    replayed = _read(converter, result, receipt)
    if is_same is not None and not is_same(value, replayed):
        raise ValueError("it would come back as something else: annotate its exact type")
    return Receipt(receipt, "json")


def _load_text(receipt: Receipt | None) -> str:
    if receipt is not None and receipt.form == "json":
        return _as_text(_from_json(receipt.text))
    return _as_text(receipt and receipt.text)


def _load(converter: Converter, result: Any, receipt: Receipt | None) -> Any:
    if receipt is None or receipt.form != "text":
        return _read(converter, result, _as_text(receipt and receipt.text))
    value = _read(converter, result, _to_json(receipt.text))
    if type(value) is not str or value != receipt.text:
        raise ValueError("the stored result is text, and would come back as something else")
    return value


def _read(converter: Converter, result: Any, receipt: str) -> Any:
    data = _from_json(receipt)
    value = converter.structure(data, result)
    # cattrs would read any text or mapping as a list, by iterating over it.
    is_made_up = type(value) in _SEQUENCES and type(data) is not list
    if is_made_up and not (names_its_member(data) and mentions_model_or_timedelta(result)):
        wrong_type("receipt", data, "a JSON array")
    return value
