"""What the task engines' adapters need of recording. It is no part of the public API."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from . import _threads
from ._core import machine
from ._core.model import OperationState
from ._errors import AttemptRefusedError
from ._journal import Journal
from ._live.predicate import as_hook
from ._live.raised import Reading, links, read

__all__ = ["Aftermath", "Reading", "aftermaths", "as_hook", "off_the_loop", "read"]

_T = TypeVar("_T")


class Aftermath(NamedTuple):
    """How an operation stands, after an exception ended one of its attempts."""

    refusal: AttemptRefusedError | None
    """What an entry would meet. None if the operation is ready."""
    was_overtaken: bool
    """Another worker has started a newer attempt, or has begun to void this one."""
    was_fenced: bool
    """The attempt had expired or been recovered, or a crash of the server had lost its claim."""


def aftermaths(journal: Journal, error: BaseException) -> list[Aftermath]:
    """One for each of this journal's attempts that `error` ended, the outermost first."""
    found, recorder = [], journal._recorder
    for name, token in reversed(links(error)):
        stored, history = recorder.read(name), recorder.events(name)
        events = {each.event.name for each in history if each.claim and each.claim.token == token}
        if events:  # otherwise the attempt was another journal's
            record, refusal = stored.record, None
            if record.state is not OperationState.READY:
                refusal = machine.refusal(record, name, stored.age_seconds)
            is_latest = record.claim is not None and record.claim.token == token
            was_overtaken = not is_latest or "void_announced" in events
            was_fenced = bool(events & {"expired", "recovered"}) or "started" not in events
            found.append(Aftermath(refusal, was_overtaken, was_fenced))
    return found


async def off_the_loop(journal: Journal, work: Callable[[], _T]) -> _T:
    """Make a call that may wait for the journal, in one of the journal's own threads."""
    recorder = await journal._source.acurrent()
    return await _threads.call(recorder.threads, False, work)
