"""Turning text such as "charge-{order.id}" into a function of a call's arguments.

Journals store what these functions give. If a rendering ever changed, finished work would run
again under its new name, so tests/golden/templates-v1.json pins both renderings.

Rendering reads attributes, and calls no method of the caller's values. That is why a value is
written by its base type's method, as in `int.__repr__(value)`.
"""

import json
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from inspect import Signature
from string import Formatter
from typing import Any, NamedTuple
from uuid import UUID

from ... import intent_digest
from ..._checks import wrong_type
from .functions import is_variadic

_NAME_TYPES = "a str, an int, a UUID, a date or an Enum of those"
_INTENT_TYPES = "a str, a number, a bool, None, a UUID, a date or an Enum of those"


class _Field(NamedTuple):
    label: str
    """How an error refers to it, such as "name: {order.id}"."""
    parameter: str
    attributes: tuple[str, ...]
    text_after: str


def from_template(option: str, template: str, signature: Signature | None) -> Callable[..., str]:
    """A function that gives the "name" or the "intent" of a call that fits `signature`."""
    if signature is None:
        raise TypeError(f"{option}: a template needs a function whose parameters can be read")
    return (_naming if option == "name" else _digesting)(template, signature)


def parameters_in(option: str, template: str, signature: Signature) -> set[str]:
    return {field.parameter for field in _parse(option, template, signature)[1]}


def _naming(template: str, signature: Signature) -> Callable[..., str]:
    opening, fields = _parse("name", template, signature)

    def name(*arguments: Any, **keywords: Any) -> str:
        parts = [opening]
        for field, value in zip(fields, _read(fields, signature, arguments, keywords), strict=True):
            parts += _in_name(field, value, is_last=field is fields[-1]), field.text_after
        return "".join(parts)

    return name


def _digesting(template: str, signature: Signature) -> Callable[..., str]:
    """The fields are digested as a JSON list. The text between them plays no part."""
    _, fields = _parse("intent", template, signature)

    def intent(*arguments: Any, **keywords: Any) -> str:
        items = map(_in_intent, fields, _read(fields, signature, arguments, keywords))
        return intent_digest(f"[{','.join(items)}]".encode())

    return intent


def _parse(option: str, template: str, signature: Signature) -> tuple[str, list[_Field]]:
    """The text before the first field, and the fields."""
    try:
        pieces = list(Formatter().parse(template))
    except ValueError as error:
        raise TypeError(f"{option}: cannot read the template {template!r}: {error}") from None
    texts, paths = [""], list[str]()
    for text, path, spec, conversion in pieces:
        texts[-1] += text  # a doubled brace splits one text into several pieces
        if path is None:
            continue
        if spec or conversion:
            raise TypeError(f"{option}: {{{path}}} may have no format spec or conversion")
        if paths and not texts[-1]:
            raise TypeError(
                f"{option}: expected a separator between {{{paths[-1]}}} and {{{path}}}, "
                "since 1 and 23 would read like 12 and 3"
            )
        paths.append(path)
        texts.append("")
    if not paths:
        raise TypeError(
            f"{option}: expected a field such as {{order.id}} in {template!r}, "
            f"or every call would have the same {option}"
        )
    fields = [_field(option, *each, signature) for each in zip(paths, texts[1:], strict=True)]
    return texts[0], fields


def _field(option: str, path: str, text_after: str, signature: Signature) -> _Field:
    label = f"{option}: {{{path}}}"
    parameter, *attributes = path.split(".")
    if not all(each.isidentifier() for each in (parameter, *attributes)):
        raise TypeError(f"{label} is neither {{parameter}} nor {{parameter.attribute}}")
    known = [each.name for each in signature.parameters.values() if not is_variadic(each)]
    if parameter not in known:
        raise TypeError(
            f"{label} needs a parameter {parameter!r}, "
            f"and the function's named parameters are ({', '.join(known)})"
        )
    return _Field(label, parameter, tuple(attributes), text_after)


def _read(
    fields: list[_Field], signature: Signature, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> list[Any]:
    """Each field's value in this call, with an `Enum` replaced by its value."""
    call = signature.bind(*arguments, **keywords)
    call.apply_defaults()
    values = []
    for field in fields:
        value = call.arguments[field.parameter]
        try:
            for attribute in field.attributes:
                value = getattr(value, attribute)
        except AttributeError as error:
            raise TypeError(f"{field.label} cannot be read: {error}") from error
        values.append(value.value if issubclass(type(value), Enum) else value)
    return values


def _in_name(field: _Field, value: Any, is_last: bool) -> str:
    if (text := _as_fixed_width_text(value)) is not None:
        return text
    if issubclass(type(value), str):
        text = body = str.__str__(value)
    elif issubclass(type(value), int) and type(value) is not bool:
        text = int.__repr__(value)
        body = text.removeprefix("-")
    else:
        wrong_type(field.label, value, _NAME_TYPES)
    if not text:
        raise ValueError(f"{field.label} is empty, and all such calls would share one name")
    # The separator has to show where the value ends. With "-", the pairs ("a-b", "c") and
    # ("a", "b-c") give one name. With "--", so do ("a-", "b") and ("a", "-b").
    separator = field.text_after
    if not is_last and (body + separator).index(separator) < len(body):
        other = next((each for each in ":/|#" if each not in body + separator), "\n")
        raise ValueError(
            f"{field.label} runs into the {separator!r} that follows it, so two calls could share "
            f"one name; choose a separator that the value never holds, such as {other!r}"
        )
    return text


def _in_intent(field: _Field, value: Any) -> str:
    """The value as JSON."""
    if (text := _as_fixed_width_text(value)) is not None:
        return json.dumps(text)
    if value is None or issubclass(type(value), (bool, str)):
        return json.dumps(value)
    if not issubclass(type(value), (int, float, Decimal)):
        wrong_type(field.label, value, _INTENT_TYPES)
    number = Decimal(float.__repr__(value) if isinstance(value, float) else value)
    sign, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        raise ValueError(f"{field.label}: expected a finite number")
    # Equal numbers need one spelling. `Decimal.normalize` would round to the thread's precision.
    significant = "".join(map(str, digits)).rstrip("0")
    if not significant:
        return "0"
    return f"{'-' * sign}{significant}e{exponent + len(digits) - len(significant)}"


def _as_fixed_width_text(value: Any) -> str | None:
    """A UUID or a date as the text that a queue would deliver, and None for anything else."""
    if issubclass(type(value), UUID):
        return UUID.__str__(value)
    if issubclass(type(value), date) and not issubclass(type(value), datetime):
        return date.isoformat(value)
    return None
