"""Values to and from plain dicts.

cattrs walks the fields, but its coercions are all turned off, since it would read "false" as True.
Strings, numbers and bools reach the values' constructors unchanged, and are checked there.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

import attrs
import cattrs
from cattrs.errors import BaseValidationError
from cattrs.gen import make_dict_structure_fn, override

from .. import (
    AttemptId,
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    Outcome,
    TerminalCategory,
)
from .._util.bounds import MAX_CAUSES, MAX_STACK_FRAMES
from .._util.checks import wrong_type
from ._errors import WireError, flatten, key_path, quote

_T = TypeVar("_T")
_E = TypeVar("_E", bound=Enum)
_Hook = Callable[[Any, Any], _T]

_VERSION = 1
_RECORDS = (InterruptionEvidence, Outcome)
_FAULTS = (BaseValidationError, WireError)


@attrs.frozen
class RepeatedKey:
    """What the JSON parser gives in place of an object that repeats a key.

    The parser does not know where in the record it is. So the error is raised later, when the
    fields are walked and the path can be named.
    """

    key: str


def _expected(what: str, data: object, path: str = "") -> WireError:
    return WireError(f"expected {what}, got {type(data).__name__}", path)


def _as_object(data: object) -> dict[Any, Any]:
    """Copy to a plain dict. A defaultdict would invent keys, and the caller's must not change."""
    if isinstance(data, dict):
        return dict(data)
    if isinstance(data, RepeatedKey):
        raise WireError("repeated key, expected it once", key_path(data.key))
    raise _expected("an object", data)


def _keep(data: object, _: object) -> object:
    return data


def _enum(cls: type[_E]) -> _Hook[_E]:
    spellings = {}
    for member in cls:
        snake = member.value
        kebab = snake.replace("_", "-")
        pascal = snake.title().replace("_", "")
        for text in (snake, snake.upper(), kebab, kebab.upper(), pascal, snake[0] + pascal[1:]):
            spellings[text] = member
    choices = "one of " + ", ".join(member.value for member in cls)

    def hook(data: object, _: object) -> _E:
        if type(data) is not str:
            raise _expected(choices, data)
        if data not in spellings:
            raise WireError(f"expected {choices}, got {quote(data)}")
        return spellings[data]

    return hook


def _optional(inner: _Hook[_T]) -> _Hook[_T | None]:
    return lambda data, cls: None if data is None else inner(data, cls)


def _array(inner: _Hook[_T], most_items: int) -> _Hook[tuple[_T, ...]]:
    def hook(data: object, _: object) -> tuple[_T, ...]:
        if data is None:
            return ()
        if not isinstance(data, (list, tuple)):
            raise _expected("an array", data)
        if len(data) > most_items:
            raise WireError(f"expected at most {most_items} items, got {len(data)}")
        items: list[_T] = []
        try:
            for item in data:
                items.append(inner(item, None))
        except _FAULTS as error:
            raise flatten(error, f"[{len(items)}]") from None
        return tuple(items)

    return hook


def _fields(cls: type[_T], **hooks: _Hook[object]) -> _Hook[_T]:
    overrides: dict[str, Any] = {
        name: override(struct_hook=hooks.get(name, _keep)) for name in cls.__annotations__
    }
    converter = cattrs.Converter()
    return make_dict_structure_fn(cls, converter, _cattrs_forbid_extra_keys=True, **overrides)


def _object(cls: type[_T], **hooks: _Hook[object]) -> _Hook[_T]:
    structure = _fields(cls, **hooks)
    return lambda data, _: structure(data if type(data) is dict else _as_object(data), cls)


def _record(cls: type[_T], **hooks: _Hook[object]) -> _Hook[_T]:
    structure = _fields(cls, **hooks)

    def hook(data: object, _: object) -> _T:
        fields = _as_object(data)
        if "version" not in fields:
            raise WireError("expected this key, but it is missing", "version")
        version = fields.pop("version")
        if type(version) is not int:
            raise _expected("int", version, "version")
        if version != _VERSION:
            advice = "; a newer version needs a newer release" if version > _VERSION else ""
            raise WireError(f"expected {_VERSION}{advice}", "version")
        return structure(fields, cls)

    return hook


_kind = _enum(InterruptionKind)
_effect = _enum(ExternalEffectDisposition)
_category = _enum(TerminalCategory)
_cleanup = _object(CleanupFacts)
_attempt = _object(AttemptId)
_cause = _object(Cause, stack=_array(_keep, MAX_STACK_FRAMES))
_evidence = _record(
    InterruptionEvidence,
    kind=_kind,
    effect=_effect,
    cleanup=_cleanup,
    attempt=_optional(_attempt),
    causes=_array(_cause, MAX_CAUSES),
)
_outcome = _record(
    Outcome, category=_category, attempt=_optional(_attempt), evidence=_optional(_evidence)
)
_HOOKS: dict[type, _Hook[object]] = {
    InterruptionKind: _kind,
    ExternalEffectDisposition: _effect,
    TerminalCategory: _category,
    CleanupFacts: _cleanup,
    AttemptId: _attempt,
    Cause: _cause,
    InterruptionEvidence: _evidence,
    Outcome: _outcome,
}


def _structure(hook: _Hook[_T], data: object) -> _T:
    try:
        return hook(data, None)
    except BaseValidationError as error:
        raise flatten(error) from None


def _unstructure(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if type(value) is tuple:
        return [_unstructure(item) for item in value]
    if type(value) not in _HOOKS:
        return value
    data = {"version": _VERSION} if type(value) in _RECORDS else {}
    for field in attrs.fields(type(value)):
        item = getattr(value, field.name)
        if item is not None and item != ():
            data[field.name] = _unstructure(item)
    return data


def to_dict(evidence: InterruptionEvidence | Outcome) -> dict[str, Any]:
    """Write evidence or an outcome as plain dicts and lists, ready for a JSON encoder.

    Args:
        evidence: The evidence or outcome to write.

    Returns:
        The record, with its `version`. Optional fields that are empty are left out.

    Raises:
        TypeError: The value is neither evidence nor an outcome.
    """
    if type(evidence) not in _RECORDS:
        wrong_type("evidence", evidence, "InterruptionEvidence or Outcome")
    data: dict[str, Any] = _unstructure(evidence)
    return data


def from_dict(data: object) -> InterruptionEvidence:
    """Read evidence from JSON that is already parsed.

    Prefer `loads` if you have the text. A parser keeps only one value of a repeated key, so this
    function cannot refuse such a record.

    Args:
        data: The parsed record. It is not changed.

    Returns:
        The evidence.

    Raises:
        WireError: The data is not a valid record of evidence.
    """
    return _structure(_evidence, data)


def outcome_from_dict(data: object) -> Outcome:
    """Read an outcome from JSON that is already parsed, as `from_dict` reads evidence.

    Args:
        data: The parsed record. It is not changed.

    Returns:
        The outcome.

    Raises:
        WireError: The data is not a valid record of an outcome.
    """
    return _structure(_outcome, data)


def configure_converter(converter: cattrs.BaseConverter) -> None:
    """Make your cattrs converter read and write this library's values strictly.

    A default converter reads `"false"` as `True`, which could turn a quarantine into "safe".

    Args:
        converter: The converter to change. Fields of other types load as they did before.
    """
    for cls, hook in _HOOKS.items():
        converter.register_structure_hook(cls, _embedded(hook))
        converter.register_unstructure_hook(cls, _unstructure)


def _embedded(hook: _Hook[_T]) -> _Hook[_T]:
    return lambda data, _: _structure(hook, data)
