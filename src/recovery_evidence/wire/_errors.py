"""The wire's one error, and how cattrs' nested errors become it."""

import json
from collections.abc import Iterator

from cattrs.errors import (
    AttributeValidationNote,
    BaseValidationError,
    ForbiddenExtraKeysError,
)

_SHOWN_CHARS = 40


class WireError(ValueError):
    """A record was refused. `path` is empty for the whole record, `line` None without a text."""

    def __init__(self, problem: str, path: str = "", line: int | None = None) -> None:
        super().__init__(problem, path, line)
        self.problem = problem
        self.path = path
        self.line = line

    def __str__(self) -> str:
        place = "" if self.line is None else f"line {self.line}"
        return ": ".join(filter(None, (place, self.path, self.problem)))


def join(parent: str, child: str) -> str:
    return parent + child if child.startswith("[") else ".".join(filter(None, (parent, child)))


def quote(text: str) -> str:
    """Foreign text, made short and harmless for a message."""
    return json.dumps(text[:_SHOWN_CHARS]) + ("..." if len(text) > _SHOWN_CHARS else "")


def key_path(key: object) -> str:
    text = str(key)
    plain = text.isascii() and text.isidentifier() and len(text) <= _SHOWN_CHARS
    return text if plain else f"[{quote(text)}]"


def flatten(error: Exception, parent: str = "") -> WireError:
    """The first fault, with the second beside it: a misspelt key is both missing and unknown."""
    faults = _faults(error, parent)
    first, second = next(faults), next(faults, None)
    return first if second is None else WireError(f"{first.problem}; {second}", first.path)


def _faults(error: Exception, path: str) -> Iterator[WireError]:
    notes = getattr(error, "__notes__", ())
    for field in [note.name for note in notes if isinstance(note, AttributeValidationNote)]:
        path = join(path, field)
    if isinstance(error, BaseValidationError):
        for inner in error.exceptions:
            yield from _faults(inner, path)
    elif isinstance(error, WireError):
        yield WireError(error.problem, join(path, error.path))
    elif isinstance(error, KeyError):
        yield WireError("expected this key, but it is missing", path)
    elif isinstance(error, ForbiddenExtraKeysError):
        for key in sorted(map(key_path, error.extra_fields)):
            yield WireError("unknown key, expected none such", join(path, key))
    else:
        # From a value's constructor, whose messages start with the field.
        field, _, problem = str(error).partition(": ")
        yield WireError(problem, join(path, field))
