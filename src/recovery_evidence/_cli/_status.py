"""The `status` command."""

import argparse
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from ..recording import Journal, OperationState
from ..recording._for_command import Look, awaits_release, looks, why_closed
from . import _show
from ._output import EXIT_HELD, EXIT_OK, SECONDS_IN, say, say_json

_UNRELEASED = "it was restored, and refuses unknown names until `release`"


class _Tally(NamedTuple):
    """What one pass over some operations found. It keeps only one of them in memory."""

    total: int
    overdue: int
    oldest: Look | None


def run(journal: Journal, arguments: argparse.Namespace) -> int:
    counts, closed = journal.counts(), why_closed(journal)
    unreleased = _UNRELEASED if awaits_release(journal) else None
    limit = arguments.unfinished_for
    held = _tally(
        chain.from_iterable(looks(journal, state) for state in _show.HELD),
        is_overdue=lambda each: each.is_past_lease,
    )
    # A journal learns of a name through an attempt, so each ready operation in it has had one.
    unfinished = _tally(
        looks(journal, OperationState.READY),
        is_overdue=lambda each: limit is not None and each.age_seconds >= limit.total_seconds(),
    )
    if arguments.json:
        say_json(
            {
                "counts": {state.value: count for state, count in counts.items()},
                "past_lease": held.overdue,
                "oldest_held": _as_json(held.oldest),
                "closed": closed or unreleased,
                "unfinished": unfinished.total,
                "unfinished_too_long": None if limit is None else unfinished.overdue,
                "oldest_unfinished": _as_json(unfinished.oldest),
            }
        )
    else:
        for state, count in counts.items():
            say(state.value, str(count))
        _say_tallies(held, unfinished)
        _show.say_closed(closed)
        if unreleased:
            say(f"The journal is not open to all: {unreleased}.")
    needs_attention = counts[OperationState.QUARANTINED] or held.overdue or unfinished.overdue
    return EXIT_HELD if needs_attention else EXIT_OK


def _tally(operations: Iterable[Look], is_overdue: Callable[[Look], bool]) -> _Tally:
    total, overdue, oldest = 0, 0, None
    for each in operations:
        total += 1
        overdue += is_overdue(each)
        if oldest is None or each.changed_at < oldest.changed_at:
            oldest = each
    return _Tally(total, overdue, oldest)


def _say_tallies(held: _Tally, unfinished: _Tally) -> None:
    if held.overdue:
        say(f"Past their lease: {held.overdue}")
    if held.oldest:
        say(f"Oldest held: {_describe(held.oldest)}")
    if unfinished.oldest:
        say(f"Unfinished: {unfinished.total}")
        if unfinished.overdue:
            say(f"Unfinished for too long: {unfinished.overdue}")
        say(f"Oldest unfinished: {_describe(unfinished.oldest)}")


def _as_json(seen: Look | None) -> dict[str, object] | None:
    if seen is None:
        return None
    return _show.as_json(seen.snapshot) | {"age_seconds": seen.age_seconds}


def _describe(seen: Look) -> str:
    snapshot, seconds = seen.snapshot, seen.age_seconds
    unit = next((unit for unit in "dhm" if seconds >= 2 * SECONDS_IN[unit]), "s")
    return (
        f"{snapshot.name}, {snapshot.state.value}, by pid {snapshot.pid} on {snapshot.host}, "
        f"last step {seconds // SECONDS_IN[unit]:.0f}{unit} ago"
    )
