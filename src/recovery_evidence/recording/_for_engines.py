"""What the task engines' adapters need of recording. It is no part of the public API."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from . import _threads
from ._core import machine
from ._core.model import OperationState
from ._errors import AttemptRefusedError
from ._journal import Journal
from ._live import raised

_T = TypeVar("_T")

# How `retry_if` reads an error, for the engines to read it alike.
cancellation_behind = raised.cancellation_behind
matches = raised.matches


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
