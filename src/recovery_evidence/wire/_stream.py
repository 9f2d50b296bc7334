"""Many records from a file, in memory that does not grow with their number."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Protocol

from .. import InterruptionEvidence
from .._bounds import MAX_ARRAY_BYTES, MAX_RECORD_BYTES
from .._checks import wrong_type
from ._codec import from_dict
from ._errors import WireError
from ._text import BLANK, decode, located, parse, too_long, undecodable, unparsable

_CHUNK_BYTES = 64 * 1024
_SNIFF_BYTES = 4
_LONGEST_TOKEN_CHARS = len(r"\ud83d\ude00")
_NOT_BLANK = re.compile(f"[^{BLANK}]")


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def read(binary_file: _Readable) -> Iterator[InterruptionEvidence]:
    """Read records of evidence from a file, one at a time.

    Args:
        binary_file: A file opened in binary mode, which holds one JSON object, an array of them,
            or JSON Lines. An array may have up to 64 MiB, and JSON Lines may have any length.

    Yields:
        The evidence of each record, in order.

    Raises:
        WireError: A record is not valid. The records before it have been yielded by then.
        TypeError: The file was opened in text mode.
    """
    window = _Window(binary_file)
    if window.peek() == "[":
        yield from _array(window)
        return
    while window.peek():
        yield window.record()
        line = window.line
        if window.peek() and window.line == line:
            raise WireError("expected LF or CRLF after a record", line=line)


def _array(window: "_Window") -> Iterator[InterruptionEvidence]:
    window.limit_to_array()
    window.skip_char()
    index = 0
    while window.peek() != "]":
        if index:
            if window.peek() != ",":
                raise WireError("expected ',' or ']'", line=window.line)
            window.skip_char()
            window.peek()
        yield window.record(f"[{index}]")
        index += 1
    window.skip_char()
    if window.peek():
        raise WireError("expected nothing after the array", line=window.line)


class _Window:
    """The decoded text that has been read and not yet used."""

    def __init__(self, file: _Readable) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._at = 0
        self._read_bytes = 0
        self._in_array = False
        self._bad_bytes: UnicodeDecodeError | None = None
        head = b""
        while len(head) < _SNIFF_BYTES and (more := self._read(0)):
            head += more
        self._encoding = json.detect_encoding(head)
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        self._decode(head)

    def limit_to_array(self) -> None:
        self._in_array = True

    def skip_char(self) -> None:
        self._at += 1

    def peek(self) -> str:
        """Skip blanks. Gives the next character, or "" at the end."""
        while True:
            found = _NOT_BLANK.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if found:
                return found.group()
            if not self._fill():
                return ""

    def record(self, path: str = "") -> InterruptionEvidence:
        line = self.line
        while True:
            try:
                data, end = parse(self._text, self._at)
                break
            except (ValueError, RecursionError) as error:
                fault = unparsable(error, line, self._at)
                if not _may_be_cut_short(error):
                    raise fault from None
            self._check_size(len(self._text))
            if not self._fill():
                raise fault
        self._check_size(end)
        self._advance(end)
        try:
            return from_dict(data)
        except WireError as error:
            raise located(error, line, path) from None

    def _check_size(self, end: int) -> None:
        record, bom = self._text[self._at : end].encode(self._encoding), "".encode(self._encoding)
        if len(record) - len(bom) > MAX_RECORD_BYTES:
            raise too_long(self.line)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _fill(self) -> bool:
        if self._bad_bytes is not None:
            raise undecodable(self._bad_bytes, self.line + self._text.count("\n", self._at))
        data = self._read(len(self._text) - self._at)
        self._decode(data)
        return bool(data) or self._bad_bytes is not None

    def _read(self, pending_chars: int) -> bytes:
        if pending_chars > _CHUNK_BYTES:
            # An unfinished record is parsed again after each read. Doubling the text each time
            # keeps the total work linear.
            data = self._file.read(pending_chars)
        else:
            # read1 does not wait for a full chunk, so a live pipe is answered line by line.
            data = getattr(self._file, "read1", self._file.read)(_CHUNK_BYTES)
        if not isinstance(data, bytes):
            wrong_type("binary_file", data, "a file opened in binary mode")
        self._read_bytes += len(data)
        if self._in_array and self._read_bytes > MAX_ARRAY_BYTES:
            raise WireError(
                f"expected an array of at most {MAX_ARRAY_BYTES} bytes; JSON Lines has no limit",
                line=self.line,
            )
        return data

    def _decode(self, data: bytes) -> None:
        text, self._bad_bytes = decode(self._decoder, data, final=not data)
        self._text = self._text[self._at :] + text
        self._at = 0


def _may_be_cut_short(error: Exception) -> bool:
    """Whether more input could mend the error. It cannot once the faulty line has ended."""
    if not isinstance(error, json.JSONDecodeError) or "\n" in error.doc[error.pos :]:
        return False
    near_the_end = len(error.doc) - error.pos <= _LONGEST_TOKEN_CHARS
    return near_the_end or error.msg.startswith("Unterminated")
