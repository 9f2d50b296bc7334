"""The bounds of `once`."""

from typing import Final

MAX_REMEMBERED_NAMES: Final = 10_000  # for which a process knows the function that used them
MAX_CALL_SHAPES: Final = 128  # of one function, whose fit to the hooks is remembered
