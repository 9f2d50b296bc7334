"""One record to and from JSON text."""

import json
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from .. import InterruptionEvidence, Outcome
from .._util.bounds import MAX_RECORD_BYTES
from .._util.checks import wrong_type
from ._codec import RepeatedKey, from_dict, outcome_from_dict, to_dict
from ._errors import WireError, join

_T = TypeVar("_T")

BLANK = " \t\r\n\ufeff"


def _object_from_pairs(pairs: list[tuple[str, object]]) -> object:
    data = dict(pairs)
    if len(data) == len(pairs):
        return data
    return RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])


parse = json.JSONDecoder(object_pairs_hook=_object_from_pairs).raw_decode


def skip_blanks(text: str, line: int) -> tuple[str, int]:
    """The text without its leading blanks, and the line on which it then starts."""
    rest = text.lstrip(BLANK)
    return rest, line + text.count("\n", 0, len(text) - len(rest))


def undecodable(error: UnicodeDecodeError, line: int) -> WireError:
    line += error.object[: error.start].decode(error.encoding).count("\n")
    return WireError(f"expected UTF-8 or UTF-16 text ({error.reason})", line=line)


def unparsable(error: ValueError | RecursionError, line: int) -> WireError:
    if isinstance(error, json.JSONDecodeError):
        return WireError(f"expected JSON ({error.msg})", line=line + error.lineno - 1)
    return WireError("expected a record, got JSON too deep or a number too long", line=line)


def convert(
    structure: Callable[[object], _T], value: object, line: int | None, parent: str = ""
) -> _T:
    try:
        return structure(value)
    except WireError as error:
        raise WireError(error.problem, join(parent, error.path), line) from None


def dumps(evidence: InterruptionEvidence | Outcome) -> str:
    """Write evidence or an outcome as JSON text.

    Args:
        evidence: The evidence or outcome to write.

    Returns:
        One line of compact ASCII. Equal values always give the same text.

    Raises:
        TypeError: The value is neither evidence nor an outcome.
    """
    return json.dumps(to_dict(evidence), separators=(",", ":"))


def loads(text: str | bytes) -> InterruptionEvidence:
    """Read one record of evidence from JSON text.

    Args:
        text: The text, or its bytes in UTF-8 or UTF-16. It may have up to 4 MiB.

    Returns:
        The evidence.

    Raises:
        WireError: The text is not exactly one valid record.
        TypeError: `text` is neither `str` nor `bytes`.

    Example:
        >>> from recovery_evidence import wire
        >>> text = '''{"version": 1, "kind": "timeout", "effect": "may_have_committed",
        ...     "cleanup": {"context_closed": true, "resources_reclaimed": true,
        ...                 "evidence_finalized": true}}'''
        >>> wire.loads(text).kind
        <InterruptionKind.TIMEOUT: 'timeout'>
        >>> wire.loads(text.replace("true", '"true"', 1))
        Traceback (most recent call last):
        recovery_evidence.wire.WireError: line 1: cleanup.context_closed: expected bool, got str
    """
    return _load(text, from_dict)


def loads_outcome(text: str | bytes) -> Outcome:
    """Read one outcome from JSON text.

    Args:
        text: The text or its bytes, as for `loads`.

    Returns:
        The outcome.

    Raises:
        WireError: The text is not exactly one valid record of an outcome.
        TypeError: `text` is neither `str` nor `bytes`.
    """
    return _load(text, outcome_from_dict)


def _load(source: str | bytes, structure: Callable[[object], _T]) -> _T:
    if not isinstance(source, (str, bytes, bytearray)):
        wrong_type("text", source, "str or bytes")
    if (
        len(source.encode(errors="replace") if isinstance(source, str) else source)
        > MAX_RECORD_BYTES
    ):
        raise WireError(f"expected a record of at most {MAX_RECORD_BYTES} bytes", line=1)
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
    except UnicodeDecodeError as error:
        raise undecodable(error, 1) from None
    text, line = skip_blanks(text, 1)
    try:
        value, end = parse(text)
    except (ValueError, RecursionError) as error:
        raise unparsable(error, line) from None
    if rest := text[end:].lstrip(BLANK):
        line += text.count("\n", 0, -len(rest))
        raise WireError("expected nothing after the record", line=line)
    return convert(structure, value, line)
