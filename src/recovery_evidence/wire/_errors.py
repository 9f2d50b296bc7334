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
    """A record was refused. This is a `ValueError`.

    Attributes:
        problem: What was expected, and what was found.
        path: The faulty field, such as `causes[0].name`. It is empty for the whole record.
        line: The line of a syntax error, or else the line on which the record starts. It is `None`
            for an item of an array, and if the record was not read from text.
    """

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
    """Shorten and escape text from a record, so that it is safe to show in a message."""
    return json.dumps(text[:_SHOWN_CHARS]) + ("..." if len(text) > _SHOWN_CHARS else "")


def key_path(key: object) -> str:
    text = str(key)
    plain = text.isascii() and text.isidentifier() and len(text) <= _SHOWN_CHARS
    return text if plain else f"[{quote(text)}]"


def flatten(error: Exception, parent: str = "") -> WireError:
    """Turn cattrs' tree of errors into one error, which names the first two faults.

    A misspelt key is both missing and unknown, and the reader needs to see both.
    """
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
        # This came from a value's constructor, whose messages start with the field's name.
        field, _, problem = str(error).partition(": ")
        yield WireError(problem, join(path, field))
