"""Argument checks. Each message reads "field: expected ...", and never shows the value.

Types must match exactly, because a subclass or a mock could redefine equality or truth.
Values call these from __attrs_post_init__, because attrs validators can be switched off.
"""

from typing import NoReturn

_DIGEST_PREFIX = "sha256:"
_DIGEST_DIGITS = 64


def wrong_type(field: str, value: object, expected: str) -> NoReturn:
    raise TypeError(f"{field}: expected {expected}, got {type(value).__name__}")


def check_type(field: str, value: object, expected: type) -> None:
    if type(value) is not expected:
        wrong_type(field, value, expected.__name__)


def check_text(field: str, value: object, most_chars: int, least_chars: int = 0) -> None:
    if type(value) is not str:
        wrong_type(field, value, "str")
    if not least_chars <= len(value) <= most_chars:
        raise ValueError(
            f"{field}: expected {least_chars} to {most_chars} characters, got {len(value)}"
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            # Surrogates survive neither JSON nor SQLite unchanged.
            raise ValueError(f"{field}: expected Unicode text, got a lone surrogate") from None


def check_int(field: str, value: object, least: int, most: int) -> None:
    if type(value) is not int:
        wrong_type(field, value, "int")
    if not least <= value <= most:
        raise ValueError(f"{field}: expected a number from {least} to {most}")


def check_tuple(field: str, value: tuple[object, ...], most_items: int) -> None:
    if type(value) is not tuple:
        wrong_type(field, value, "tuple")
    if len(value) > most_items:
        raise ValueError(f"{field}: expected at most {most_items} items, got {len(value)}")


def check_intent(value: object) -> None:
    if type(value) is not str:
        wrong_type("intent", value, "str")
    if value.rstrip("0123456789abcdef") != _DIGEST_PREFIX or (
        len(value) != len(_DIGEST_PREFIX) + _DIGEST_DIGITS
    ):
        raise ValueError("intent: expected 'sha256:' and 64 lowercase hex digits")


class NoSubclasses:
    """Makes `@final` hold at run time for the classes that derive from it directly."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        if cls.__bases__ != (NoSubclasses,):
            raise TypeError(f"{cls.__name__} cannot subclass a final class")
