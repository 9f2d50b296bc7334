"""Turning text such as "charge-{order.id}" into a function of a call's arguments.

Journals store what these functions give. If a rendering ever changed, finished work would run
again under its new name, so tests/stored/templates-v1.json pins both renderings.

Rendering reads attributes, and calls no method of the caller's values. That is why a value is
written by its base type's method, as in `int.__repr__(value)`.
"""

import json
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import reduce
from inspect import BoundArguments, Signature
from string import Formatter
from typing import Any, NamedTuple
from uuid import UUID

from ... import intent_digest
from ..._util.checks import wrong_type
from .introspection import is_variadic
from .parameters import check_no_data_is_left_out

_NAME_TYPES = "a str, an int, a UUID, a date or an Enum of those"
_INTENT_TYPES = "a str, a number, a bool, None, a UUID, a date or an Enum of those"


class _Field(NamedTuple):
    label: str  # how an error refers to it, such as "name: {order.id}"
    parameter: str
    attributes: list[str]


class Template:
    """Its methods take the arguments of a call."""

    def __init__(self, option: str, template: str, signature: Signature | None) -> None:
        if signature is None:
            raise TypeError(f"{option}: a template needs a function whose parameters can be read")
        self._bind = signature.bind
        self._texts, paths = _parse(option, template)
        self._fields = [_field(option, path, signature) for path in paths]
        self.parameters = {field.parameter for field in self._fields}
        # Templates of one pattern give the same names, whatever their fields are called. But in one
        # without a word, such as "{kind}/{id}", a field may be what tells the kind of work.
        has_word = any(map(str.isalnum, "".join(self._texts)))
        self.pattern = "{...}".join(self._texts) if has_word or len(paths) == 1 else template

    def name(self, /, *arguments: Any, **keywords: Any) -> str:
        return self._name(self._bind(*arguments, **keywords))

    def whole_name(self, /, *arguments: Any, **keywords: Any) -> str:
        """The name, if it covers all the data of the call."""
        call = self._bind(*arguments, **keywords)
        check_no_data_is_left_out(call, self.parameters)
        return self._name(call)

    def intent(self, /, *arguments: Any, **keywords: Any) -> str:
        """The fields are digested as a JSON list. The text between them plays no part."""
        call = self._bind(*arguments, **keywords)
        items = (_in_intent(field, _read(field, call)) for field in self._fields)
        return intent_digest(f"[{','.join(items)}]".encode())

    def _name(self, call: BoundArguments) -> str:
        name = self._texts[0]
        for field, after in zip(self._fields, self._texts[1:], strict=True):
            separator = None if field is self._fields[-1] else after
            name += _in_name(field, _read(field, call), separator) + after
        return name


def _parse(option: str, template: str) -> tuple[tuple[str, ...], list[str]]:
    """The texts around the fields, and the fields."""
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
        if paths and not texts[-1]:  # 1 and 23 would read like 12 and 3
            raise TypeError(
                f"{option}: expected a separator between {{{paths[-1]}}} and {{{path}}}"
            )
        paths.append(path)
        texts.append("")
    if not paths:
        raise TypeError(f"{option}: expected a field such as {{order.id}} in {template!r}")
    return tuple(texts), paths


def _field(option: str, path: str, signature: Signature) -> _Field:
    label = f"{option}: {{{path}}}"
    parameter, *attributes = path.split(".")
    if not all(each.isidentifier() for each in (parameter, *attributes)):
        raise TypeError(f"{label} is neither {{parameter}} nor {{parameter.attribute}}")
    known = [each.name for each in signature.parameters.values() if not is_variadic(each)]
    if parameter not in known:
        raise TypeError(f"{label} needs a parameter {parameter!r} among ({', '.join(known)})")
    return _Field(label, parameter, attributes)


def _read(field: _Field, call: BoundArguments) -> Any:
    """The field's value in this call, with an `Enum` replaced by its value."""
    value = call.arguments.get(field.parameter, call.signature.parameters[field.parameter].default)
    try:
        value = reduce(getattr, field.attributes, value)
    except AttributeError as error:
        raise TypeError(f"{field.label} cannot be read: {error}") from error
    return value.value if issubclass(type(value), Enum) else value


def _in_name(field: _Field, value: Any, separator: str | None) -> str:
    if issubclass(type(value), int) and type(value) is not bool:
        text = int.__repr__(value)
        body = text.removeprefix("-")  # no field is empty, so a sign cannot pass for a separator
    else:
        text = body = _as_text(field, value, _NAME_TYPES)
    if not text:
        raise ValueError(f"{field.label} is empty, and all such calls would share one name")
    # The separator has to show where the value ends. With "-", the pairs ("a-b", "c") and
    # ("a", "b-c") give one name. With "--", so do ("a-", "b") and ("a", "-b").
    if separator is not None and (body + separator).index(separator) < len(body):
        other = next((each for each in ":/|#" if each not in body + separator), "\n")
        raise ValueError(
            f"{field.label} runs into the {separator!r} that follows it, so two calls could share "
            f"one name; choose a separator that the value never holds, such as {other!r}. If the "
            "journal has such names already, keep them with a function in place of the template"
        )
    return text


def _in_intent(field: _Field, value: Any) -> str:
    """The value as JSON."""
    if value is None or type(value) is bool:
        return json.dumps(value)
    if not issubclass(type(value), (int, float, Decimal)):
        return json.dumps(_as_text(field, value, _INTENT_TYPES))
    number = Decimal(float.__repr__(value) if isinstance(value, float) else value)
    sign, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        raise ValueError(f"{field.label}: expected a finite number")
    # Equal numbers need one spelling. `Decimal.normalize` would round to the thread's precision.
    significant = "".join(map(str, digits)).rstrip("0")
    if not significant:
        return "0"
    return f"{'-' * sign}{significant}e{exponent + len(digits) - len(significant)}"


def _as_text(field: _Field, value: Any, expected: str) -> str:
    """Text as it is, and a UUID or a date as a queue would deliver it."""
    if issubclass(type(value), str):
        return str.__str__(value)
    if issubclass(type(value), UUID):
        return UUID.__str__(value)
    if issubclass(type(value), date) and not issubclass(type(value), datetime):
        return date.isoformat(value)
    wrong_type(field.label, value, expected)
