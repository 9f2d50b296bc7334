"""Which attempt a request belongs to, also in a thread that lacks the attempt's context."""

import threading
from contextvars import ContextVar
from typing import NamedTuple

from .._attempt.attempt import Attempt, innermost_attempt
from .._context import Lookup, innermost, is_unseen
from .ledger import Ledger, ledger_of, note_stray_write
from .request import READ_METHODS

_OF_THREAD = "_recovery_evidence_place"


class Place(NamedTuple):
    """An attempt, and the thread beside it if the code is not the attempt's own work."""

    ledger: Ledger
    thread: threading.Thread | None = None


# Where a pool's job was submitted from, if that was a thread beside an attempt.
job_place: ContextVar[Place | None] = ContextVar("recovery_evidence.job", default=None)

# The attempt whose watchers are exiting. It is sealed, but their cleanup may need the network.
cleaning_up: ContextVar[Attempt | None] = ContextVar("recovery_evidence.cleanup", default=None)


def find_place() -> Place | None:
    """None outside any attempt. Work that a failed attempt has left behind stays in its place."""
    if is_unseen():
        return None
    if innermost.get() is None:
        place = job_place.get() or vars(threading.current_thread()).get(_OF_THREAD)
        return None if place is None else _as_of_now(*place)
    attempt = innermost_attempt()
    if attempt is None or attempt is cleaning_up.get():
        return None
    return _as_of_now(ledger_of(attempt), None)


def _as_of_now(ledger: Ledger, thread: threading.Thread | None) -> Place | None:
    # A completed attempt never runs again, and a thread beside an attempt is free after its block.
    for each in ledger.chain:
        if not (each.owner.is_inherited or (thread is not None and each.owner.is_sealed)):
            return Place(each, thread)
    return None


def place_thread(thread: threading.Thread, starter: Place) -> None:
    """What a sealed attempt's leftover work starts is leftover work too."""
    ledger = starter.ledger
    ledger.note_thread(thread)
    is_leftover = ledger.owner.is_sealed and not ledger.is_completing
    vars(thread)[_OF_THREAD] = Place(ledger, None if is_leftover else thread)


def note_sent_outside(method: str) -> None:
    """The wire's wrappers call this at the first byte of a request that has no exchange."""
    here = innermost.get()
    if method in READ_METHODS or is_unseen() or (isinstance(here, Lookup) and here.is_open):
        return
    attempt = cleaning_up.get()
    if attempt is not None and not ledger_of(attempt).owner.has_ended:
        ledger_of(attempt).owner.note_unmarked_effect()
    else:
        note_stray_write()
