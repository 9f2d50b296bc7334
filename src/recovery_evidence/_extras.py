"""Names the extra when an optional library is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}: this needs the {extra!r} extra, recovery-evidence[{extra}]", name=error.name
        ) from error
