"""The one private interface that our own adapters may use. It is no part of the public API."""

from .. import Cause, TerminalCategory
from ._live.attempt import Attempt, owner_of


def watchers_of(attempt: Attempt) -> tuple[object, ...]:
    """Every watcher that the attempt was given."""
    return owner_of(attempt).plan.watchers


def was_ever_marked(attempt: Attempt) -> bool:
    """Whether it, or an attempt inside it, has had a mark or a receipt, refuted or not."""
    return owner_of(attempt).was_marked


def refuses_repeats(attempt: Attempt) -> bool:
    """Whether every client must refuse a repeat here, as under `once`."""
    return any(each.plan.under_once for each in owner_of(attempt).chain())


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
    owner = owner_of(attempt)
    if owner.first_cause is None:
        owner.first_cause = cause


def set_category(attempt: Attempt, category: TerminalCategory) -> None:
    """Store what an outside observer made of the attempt, along with its end."""
    owner_of(attempt).category = category
