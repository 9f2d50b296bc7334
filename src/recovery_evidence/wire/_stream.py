"""Many records from a file. The standard library decodes the bytes and parses the JSON."""

import io
import json
from collections.abc import Iterator
from typing import Protocol

from .. import InterruptionEvidence
from .._util.bounds import MAX_ARRAY_BYTES, MAX_RECORD_BYTES
from .._util.checks import wrong_type
from ._codec import from_dict
from ._errors import WireError
from ._text import BLANK, convert, parse, skip_blanks, undecodable, unparsable


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read(binary_file: _Readable) -> Iterator[InterruptionEvidence]:
    """Read records of evidence from a file, one at a time.

    Args:
        binary_file: A file opened in binary mode, which holds one JSON object, an array of them,
            or JSON Lines. An array is parsed whole, and may have up to 64 MiB. JSON Lines may have
            any length.

    Yields:
        The evidence of each record, in order.

    Raises:
        WireError: A record is not valid. Earlier records may have been yielded by then.
        TypeError: The file was opened in text mode.
    """
    source = _Source(binary_file)
    values = _values(io.TextIOWrapper(source, json.detect_encoding(source.head), newline="\n"))
    for position, (value, line) in enumerate(values):
        if position == 0 and isinstance(value, list):
            for index, item in enumerate(value):
                yield convert(from_dict, item, line=None, parent=f"[{index}]")
            if extra := next(values, None):
                raise WireError("expected nothing after the array", line=extra[1])
        else:
            yield convert(from_dict, value, line)


class _Source(io.RawIOBase):
    """The caller's file, with its first bytes read ahead. Closing this leaves that file open."""

    name = ""

    def __init__(self, file: _Readable) -> None:
        if not isinstance(nothing := file.read(0), bytes):
            wrong_type("binary_file", nothing, "a file opened in binary mode")
        self.head = b"".join(file.read(1) for _ in range(4))
        # read1 does not wait for a full buffer, so a live pipe is answered line by line.
        self._read = getattr(file, "read1", file.read)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        head, self.head = self.head, b""
        return head or self._read(size)


def _values(file: io.TextIOBase) -> Iterator[tuple[object, int]]:
    """Each JSON value in the file, with the line on which it starts."""
    text, line = "", 1
    while text := text or _read_lines(file, 1, line):
        text, line = skip_blanks(text, line)
        if not text:
            continue
        kind, most = (
            ("an array", MAX_ARRAY_BYTES) if text[0] == "[" else ("a record", MAX_RECORD_BYTES)
        )
        too_long = f"expected {kind} of at most {most} bytes"
        try:
            value, end = parse(text)
        except (ValueError, RecursionError) as error:
            if len(text) > most:
                raise WireError(too_long, line=line) from None
            # An indented value goes on in later lines. Doubling the text keeps the work linear.
            ran_out = isinstance(error, json.JSONDecodeError) and error.pos == len(text)
            if ran_out and (more := _read_lines(file, len(text), line + text.count("\n"))):
                text += more
                continue
            raise unparsable(error, line) from None
        if end > most:
            raise WireError(too_long, line=line)
        yield value, line
        text, line = text[end:], line + text.count("\n", 0, end)
        if text.partition("\n")[0].strip(BLANK):
            raise WireError("expected LF or CRLF after a record", line=line)


def _read_lines(file: io.TextIOBase, least_chars: int, line: int) -> str:
    text = ""
    try:
        while len(text) < least_chars and (more := file.readline(MAX_ARRAY_BYTES + 1)):
            text += more
    except UnicodeDecodeError as error:
        raise undecodable(error, line + text.count("\n")) from None
    return text
