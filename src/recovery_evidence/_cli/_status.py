"""The `status` command."""

import argparse
import math
from collections import Counter

from ..recording import Journal, OperationState
from ..recording._internal import Look, awaits_release, looks, why_closed
from . import _show
from ._location import command_line
from ._output import EXIT_HELD, EXIT_OK, SECONDS_IN, inert, say, say_json

UNRELEASED = "it was restored, and refuses unknown names until `release`"

_OVERDUE = {
    "past_lease": "Past their lease",
    "running_too_long": "Running without a lease for too long",
    "unfinished_too_long": "Unfinished for too long",
}


def run(journal: Journal, arguments: argparse.Namespace) -> int:
    counts, limit = journal.counts(), arguments.unfinished_for
    closed, unreleased = why_closed(journal), UNRELEASED if awaits_release(journal) else None
    overdue, oldest = _scan(journal, math.inf if limit is None else limit.total_seconds())
    if arguments.json:
        say_json(
            {
                "counts": {state.value: count for state, count in counts.items()},
                "past_lease": overdue["past_lease"],
                "oldest_held": _as_json(oldest.get("held")),
                "closed": closed or unreleased,
                "unfinished": counts[OperationState.READY],
                "unfinished_too_long": None if limit is None else overdue["unfinished_too_long"],
                "running_too_long": None if limit is None else overdue["running_too_long"],
                "oldest_unfinished": _as_json(oldest.get("unfinished")),
            }
        )
    else:
        for state, count in counts.items():
            say(state.value, str(count))
        for kind, count in overdue.items():
            say(f"{_OVERDUE[kind]}: {count}")
        for group, seen in oldest.items():
            say(f"Oldest {group}: {_describe(seen)}")
            say(f"  {command_line(arguments, 'show', name=seen.snapshot.name)}")
        if counts[OperationState.QUARANTINED]:
            say("To see every quarantine:")
            say(f"  {command_line(arguments, 'list', '--state=quarantined')}")
        if closed:
            say(f"The journal takes no steps: {closed}.")
        if unreleased:
            say(f"The journal is not open to all: {unreleased}.")
    needs_attention = counts[OperationState.QUARANTINED] or overdue or closed or unreleased
    return EXIT_HELD if needs_attention else EXIT_OK


def _scan(journal: Journal, limit_seconds: float) -> tuple[Counter[str], dict[str, Look]]:
    """Count the overdue operations of each kind, and find the oldest held and unfinished ones."""
    overdue: Counter[str] = Counter()
    oldest: dict[str, Look] = {}
    # A journal learns of a name through an attempt, so each ready operation in it is unfinished.
    for state in (*_show.HELD, OperationState.READY):
        group = "unfinished" if state is OperationState.READY else "held"
        for seen in looks(journal, state):
            if group not in oldest or seen.changed_at < oldest[group].changed_at:
                oldest[group] = seen
            if seen.is_past_lease:
                overdue["past_lease"] += 1
            elif seen.age_seconds >= limit_seconds:
                if state is OperationState.READY:
                    overdue["unfinished_too_long"] += 1
                elif state is OperationState.RUNNING and seen.snapshot.lease_ends_at is None:
                    overdue["running_too_long"] += 1
    return overdue, oldest


def _as_json(seen: Look | None) -> dict[str, object] | None:
    return seen and _show.as_json(seen) | {"age_seconds": seen.age_seconds}


def _describe(seen: Look) -> str:
    snapshot, seconds = seen.snapshot, seen.age_seconds
    unit = next((unit for unit in "dhm" if seconds >= 2 * SECONDS_IN[unit]), "s")
    return (
        f"{inert(snapshot.name)}, {snapshot.state.value}, by pid {snapshot.pid} on "
        f"{inert(str(snapshot.host))}, last step {seconds // SECONDS_IN[unit]:.0f}{unit} ago"
    )
