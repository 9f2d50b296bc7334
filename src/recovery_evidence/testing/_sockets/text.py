"""Makes text from the code under test fit to print."""

from collections.abc import Sequence

from ..._util.bounds import MAX_SHOWN_CHARS, MAX_SHOWN_ITEMS


def printable(text: str) -> str:
    """Escape all but printable ASCII, and cut the text short."""
    escaped = text[: MAX_SHOWN_CHARS + 1].encode("unicode_escape").decode()
    return escaped if len(escaped) <= MAX_SHOWN_CHARS else escaped[:MAX_SHOWN_CHARS] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_few(lines: Sequence[str]) -> list[str]:
    left_out = len(lines) - MAX_SHOWN_ITEMS
    return [*lines[:MAX_SHOWN_ITEMS], f"... and {left_out} more"] if left_out > 0 else list(lines)
