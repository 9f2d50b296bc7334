"""One record to and from JSON text."""

import codecs
import json
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from .. import InterruptionEvidence, Outcome
from .._bounds import MAX_RECORD_BYTES
from .._checks import wrong_type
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


def decode(
    decoder: codecs.IncrementalDecoder, data: bytes, *, final: bool
) -> tuple[str, UnicodeDecodeError | None]:
    """Decode up to the first bad byte, and give that text along with the error, if any.

    The caller needs the good text to name the error's line, and to read the records before it.
    """
    try:
        return decoder.decode(data, final), None
    except UnicodeDecodeError as error:
        return decoder.decode(data[: error.start - len(error.object)]), error


def too_long(line: int) -> WireError:
    return WireError(f"expected a record of at most {MAX_RECORD_BYTES} bytes", line=line)


def undecodable(error: UnicodeDecodeError, line: int) -> WireError:
    return WireError(f"expected UTF-8 or UTF-16 text ({error.reason})", line=line)


def unparsable(error: ValueError | RecursionError, line: int, start: int) -> WireError:
    """`line` is where the record starts, and `start` its offset in the parsed text."""
    if isinstance(error, json.JSONDecodeError):
        line += error.doc.count("\n", start, error.pos)
        return WireError(f"expected JSON ({error.msg})", line=line)
    return WireError("expected a record, got JSON too deep or a number too long", line=line)


def located(error: WireError, line: int, parent: str = "") -> WireError:
    return WireError(error.problem, join(parent, error.path), line)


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
    text = _as_text(source)
    start = len(text) - len(text.lstrip(BLANK))
    line = 1 + text.count("\n", 0, start) if start else 1
    try:
        data, end = parse(text, start)
    except (ValueError, RecursionError) as error:
        raise unparsable(error, line, start) from None
    if end < len(text) and (rest := text[end:].lstrip(BLANK)):
        line = 1 + text.count("\n", 0, -len(rest))
        raise WireError("expected nothing after the record", line=line)
    try:
        return structure(data)
    except WireError as error:
        raise located(error, line) from None


def _as_text(source: str | bytes) -> str:
    if not isinstance(source, (str, bytes, bytearray)):
        wrong_type("text", source, "str or bytes")
    if len(source) > MAX_RECORD_BYTES:
        raise too_long(1)
    if isinstance(source, str):
        if not source.isascii() and len(source.encode(errors="replace")) > MAX_RECORD_BYTES:
            raise too_long(1)
        return source
    decoder = codecs.getincrementaldecoder(json.detect_encoding(source))()
    text, error = decode(decoder, source, final=True)
    if error is not None:
        raise undecodable(error, 1 + text.count("\n"))
    return text
