"""The one private interface that our own adapters may use. It is no part of the public API."""

from .. import Cause
from ._attempt import Attempt


def watchers_of(attempt: Attempt) -> tuple[object, ...]:
    """Every watcher that the attempt was given."""
    return attempt._watchers


def was_ever_marked(attempt: Attempt) -> bool:
    """Whether it, or an attempt inside it, has had a mark or a receipt, refuted or not."""
    return attempt._was_marked


def refuses_repeats(attempt: Attempt) -> bool:
    """Whether every client must refuse a repeat here, whatever its released behaviour."""
    return any(each._refuses_repeats for each in attempt._chain())


def set_first_cause(attempt: Attempt, cause: Cause | BaseException) -> None:
    """Put a failure that the block hid in front of the evidence's causes. The first call wins."""
    if attempt._first_cause is None:
        attempt._first_cause = cause
