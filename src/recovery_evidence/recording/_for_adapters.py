"""The one private interface that our own adapters may use. It is no part of the public API."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from .. import Cause, TerminalCategory
from . import _threads
from ._core import machine
from ._core.model import OperationState
from ._errors import AttemptRefusedError
from ._journal import Journal
from ._live import raised
from ._live.attempt import Attempt, owner_of

_T = TypeVar("_T")

# How `retry_if` reads an error, for the engines to read it alike.
cancellation_behind = raised.cancellation_behind
matches = raised.matches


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


class Aftermath(NamedTuple):
    """How an operation stands, after an exception ended one of its attempts."""

    refusal: AttemptRefusedError | None
    """What an entry would meet. None if the operation is ready."""
    is_latest: bool
    was_fenced: bool
    """Also if a crash of the journal's server lost its claim."""


def ended_an_attempt(error: BaseException) -> bool:
    """In any journal. This reads none."""
    return bool(raised.links(error))


def aftermaths(journal: Journal, error: BaseException) -> list[Aftermath]:
    """One for each of this journal's attempts that `error` ended, the outermost first."""
    found = []
    for name, token in reversed(raised.links(error)):
        stored, history = journal._recorder.read(name), journal._recorder.events(name)
        events = {each.event.name for each in history if each.claim and each.claim.token == token}
        if events:  # otherwise the attempt was another journal's
            record, refusal = stored.record, None
            if record.state is not OperationState.READY:
                refusal = machine.refusal(record, name, stored.age_seconds)
            is_latest = record.claim is not None and record.claim.token == token
            was_fenced = bool(events & {"expired", "recovered"}) or "started" not in events
            found.append(Aftermath(refusal, is_latest, was_fenced))
    return found


async def off_the_loop(journal: Journal, work: Callable[[], _T]) -> _T:
    """Make a call that may wait for the journal, in one of the journal's own threads."""
    return await _threads.call(journal._recorder.threads, False, work)
