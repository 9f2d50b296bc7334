"""The lines that a child sends. Pure: bytes in, messages out."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._util.bounds import MAX_LINE_BYTES, MAX_NAME_CHARS

FD_VARIABLE = "RECOVERY_EVIDENCE_FD"
INODE_VARIABLE = "RECOVERY_EVIDENCE_INODE"  # in case the number is reused for another socket
REPLY = b"ok\n"


class ProtocolError(Exception):
    """The child broke the protocol. The message never quotes the line, which may hold a secret."""


class Message(NamedTuple):
    word: str
    name: str = ""


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_CHARS and text.isprintable() and text == text.strip()


def check_name(field: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{field}: expected str, got {type(name).__name__}")
    if not is_name(name):
        raise ValueError(
            f"{field}: expected 1 to {MAX_NAME_CHARS} printable characters, "
            "with no space at either end"
        )


class Reader:
    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> Iterator[Message]:
        """Give the messages that this data completes. Empty data ends the stream."""
        *lines, self._pending = (self._pending + data).split(b"\n")
        yield from map(_parse, lines)
        _check_length(self._pending)
        if self._pending and not data:
            raise ProtocolError("the child's last line has no end")


def _check_length(line: bytes) -> None:
    if len(line) >= MAX_LINE_BYTES:
        raise ProtocolError(f"a line is longer than {MAX_LINE_BYTES} bytes")


def _parse(line: bytes) -> Message:
    _check_length(line)
    try:
        word, space, name = line.removesuffix(b"\r").decode().partition(" ")
    except UnicodeDecodeError:
        raise ProtocolError("a line is not UTF-8") from None
    if word in ("effect", "done") and not space:
        return Message(word)
    if word in ("point", "failed") and is_name(name):
        return Message(word, name)
    raise ProtocolError("expected `effect`, `point NAME`, `done` or `failed NAME`")
