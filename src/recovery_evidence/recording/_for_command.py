"""What the command needs of a durable journal beyond its public names."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from . import _moving
from ._core import machine
from ._core.model import OperationState, Stored
from ._errors import JournalError
from ._journal import Journal
from ._opening import open_to_fill
from ._snapshot import Snapshot, snapshot_of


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
    return _moving.move(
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
