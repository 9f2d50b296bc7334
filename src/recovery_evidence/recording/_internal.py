"""All that our adapters, checks and command use of recording beyond its public names."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from .. import TerminalCategory
from . import _threads
from ._attempt.attempt import Attempt, attempts_around, owner_of
from ._attempt.exceptions import Reading, links, read
from ._attempt.retry_if import as_hook
from ._context import call_outside_attempts
from ._core import machine
from ._core.model import OperationState, Stored
from ._errors import AttemptRefusedError, JournalError
from ._journal import DEFAULT_SCHEMA, DurableJournal, Journal, is_url, open_to_fill
from ._sending.exchange import Exchange
from ._sending.hop import Sender
from ._sending.ledger import ledger_of
from ._sending.libraries.httpx import library_of, mark_if_unknown
from ._sending.places import Place
from ._sending.request import (
    READ_METHODS,
    HeaderPairs,
    Headers,
    Identity,
    Request,
    Response,
    make_request,
)
from ._sending.rules import Hook, Rules, rules_of, set_rules
from ._sending.wrapping import require_wrappers
from ._snapshot import Snapshot, snapshot_of
from ._staging import (
    Touched,
    Worker,
    end_attempts,
    journal_warnings_hidden,
    noting_steps,
    report_touched_operations,
)
from ._storage import moving
from ._threads import on_event_loop, run_blocking

__all__ = [
    "DEFAULT_SCHEMA",
    "READ_METHODS",
    "Aftermath",
    "DurableJournal",
    "Exchange",
    "HeaderPairs",
    "Headers",
    "Hook",
    "Identity",
    "Look",
    "Place",
    "Reading",
    "Request",
    "Response",
    "Rules",
    "Sender",
    "Touched",
    "Worker",
    "aftermaths",
    "as_hook",
    "attempts_around",
    "awaits_release",
    "call_outside_attempts",
    "end_attempts",
    "has_ended",
    "has_standing_mark",
    "is_url",
    "journal_warnings_hidden",
    "library_of",
    "look",
    "looks",
    "make_request",
    "mark_if_unknown",
    "move",
    "note_unmarked_effect",
    "noting_steps",
    "off_the_loop",
    "on_event_loop",
    "place_of",
    "promise_seen_effects",
    "read",
    "refuse_lease",
    "report_touched_operations",
    "require_wrappers",
    "rules_of",
    "run_blocking",
    "set_attempt_rules",
    "set_category",
    "set_rules",
    "why_closed",
    "withdraw_at",
]

_T = TypeVar("_T")

# For watchers.


def has_ended(attempt: Attempt) -> bool:
    """True also in a fork of the process that owns it."""
    owner = owner_of(attempt)
    return owner.has_ended or owner.is_inherited


def note_unmarked_effect(attempt: Attempt) -> None:
    """An effect may have begun with no mark. That forbids a retry, and proves no success."""
    if not has_ended(attempt):
        owner_of(attempt).note_unmarked_effect()


def promise_seen_effects(attempt: Attempt) -> None:
    """The caller promises that every effect of the attempt is a request that we see."""
    attempt.promise_marks()
    ledger_of(attempt).is_promised_every_effect = True


def set_attempt_rules(attempt: Attempt, rules: Rules) -> None:
    ledger = ledger_of(attempt)
    if ledger.rules not in (None, rules):
        raise ValueError("watchers: expected one `http_rules` at most, with all the hooks in it")
    ledger.rules = rules


def refuse_lease(attempt: Attempt, what: str) -> None:
    """For an adapter whose work can outlive its owner, which breaks a lease's promise."""
    for each in owner_of(attempt).chain():
        if each.plan.lease_seconds is not None:
            raise ValueError(
                f"lease: {what} can outlive its owner, so it cannot start under the lease of "
                f"operation {each.plan.name!r}"
            )


def set_category(attempt: Attempt, category: TerminalCategory) -> None:
    """Store what an outside observer made of the attempt, along with its end."""
    owner_of(attempt).note_category(category)


def place_of(attempt: Attempt) -> Place:
    """A page's requests are the attempt's own work, whichever thread sends them."""
    return Place(ledger_of(attempt))


def has_standing_mark(attempt: Attempt) -> bool:
    return owner_of(attempt).has_standing_mark


# For the task engines.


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


# For the command.


class Look(NamedTuple):
    """A snapshot, with what else the same read says. Time is the journal's own."""

    snapshot: Snapshot
    changed_at: float
    age_seconds: float
    """The time since its last step."""
    is_past_lease: bool
    known_committed: bool
    never_read_reference: bool


def look(journal: Journal, name: str) -> Look:
    return _look(name, journal._recorder.read(name))


def looks(journal: Journal, state: OperationState | None, prefix: str = "") -> Iterator[Look]:
    """Read the operations in the order of their names, with one batch in memory at a time."""
    for page in journal._recorder.pages(state, prefix):
        for name, stored, _ in page:
            if not name.startswith(prefix):
                return
            yield _look(name, stored)


def why_closed(journal: Journal) -> str | None:
    """Why the journal takes no steps, or None if it does."""
    return journal._recorder.standing().why_closed


def awaits_release(journal: Journal) -> bool:
    return journal._recorder.standing().awaits_release


def withdraw_at(journal: Journal, name: str, revision: str | None) -> None:
    journal.operation(name)._take(lambda record: machine.withdraw(record, name), revision)


def move(journal: Journal, location: str, **options: Any) -> bool:
    """Move the journal into a new one. False if an earlier run has already done so."""
    # SQLite must never open one file under two hard links, as each would get a log of its own.
    with suppress(OSError):
        if os.path.samefile(location, journal._recorder.location):
            raise JournalError(f"journal {location!r}: the target is the source")
    return moving.move(
        journal._recorder, lambda new: open_to_fill(location, new, **options)._recorder
    )


def _look(name: str, stored: Stored) -> Look:
    record, changed_at = stored.record, stored.changed_at or 0.0
    lease = record.claim and record.claim.lease_seconds
    return Look(
        snapshot_of(name, stored),
        changed_at,
        max(0.0, stored.read_at - changed_at),
        record.state is OperationState.RUNNING
        and lease is not None
        and stored.age_seconds >= lease,
        record.known_committed,
        record.never_read_reference,
    )
