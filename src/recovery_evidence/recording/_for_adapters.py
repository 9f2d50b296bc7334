"""What our own watchers need of an attempt. It is no part of the public API."""

from .. import Cause, TerminalCategory
from ._context import in_lookup as in_lookup
from ._live.attempt import Attempt, owner_of
from ._live.attempt import attempts_around as attempts_around


def watchers_of(attempt: Attempt) -> tuple[object, ...]:
    """Every watcher that the attempt was given."""
    return owner_of(attempt).plan.watchers


def has_ended(attempt: Attempt) -> bool:
    """True also in a fork of the process that owns it."""
    owner = owner_of(attempt)
    return owner.has_ended or owner.is_inherited


def was_ever_marked(attempt: Attempt) -> bool:
    """Whether it, or an attempt inside it, has had a mark or a receipt, refuted or not."""
    return owner_of(attempt).was_marked


def is_under_once(attempt: Attempt) -> bool:
    """Whether this very attempt belongs to a `once` call."""
    return owner_of(attempt).plan.under_once


def refuses_repeats(attempt: Attempt) -> bool:
    """Whether it, or an attempt around it, belongs to a `once` call."""
    return any(each.plan.under_once for each in owner_of(attempt).chain())


def count_doubt(attempt: Attempt) -> None:
    """An effect may have begun with no mark. That forbids a retry, and proves no success."""
    if not has_ended(attempt):
        owner_of(attempt).doubt()


def refuse_lease(attempt: Attempt, what: str) -> None:
    """For an adapter whose work can outlive its owner, which breaks a lease's promise."""
    for each in owner_of(attempt).chain():
        if each.plan.lease_seconds is not None:
            raise ValueError(
                f"lease: {what} can outlive its owner, so it cannot start under the lease of "
                f"operation {each.plan.name!r}"
            )


def set_first_cause(attempt: Attempt, cause: Cause | BaseException) -> None:
    """Put a failure that the block hid in front of the evidence's causes. The first call wins."""
    owner_of(attempt).note_hidden_failure(cause)


def set_category(attempt: Attempt, category: TerminalCategory) -> None:
    """Store what an outside observer made of the attempt, along with its end."""
    owner_of(attempt).note_category(category)
