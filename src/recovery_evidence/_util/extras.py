"""Names the extra when an optional library is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(*extras: str) -> Iterator[None]:
    """Any one of the extras will do."""
    try:
        yield
    except ModuleNotFoundError as error:
        needed = " or ".join(f"the {each!r} extra, recovery-evidence[{each}]" for each in extras)
        raise ModuleNotFoundError(f"{error}: this needs {needed}", name=error.name) from error
