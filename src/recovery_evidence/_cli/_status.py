"""The `status` command."""

import argparse

from ..recording import Journal, OperationState
from ..recording._for_command import Look, awaits_release, looks, why_closed
from . import _show
from ._output import EXIT_HELD, EXIT_OK, SECONDS_IN, say, say_json

_UNRELEASED = "it was restored, and refuses unknown names until `release`"


def run(journal: Journal, arguments: argparse.Namespace) -> int:
    counts, closed = journal.counts(), why_closed(journal)
    unreleased = _UNRELEASED if awaits_release(journal) else None
    oldest, past_lease = None, 0
    for state in _show.HELD:
        for each in looks(journal, state):
            past_lease += each.is_past_lease
            if oldest is None or each.changed_at < oldest.changed_at:
                oldest = each
    if arguments.json:
        held = oldest and _show.as_json(oldest.snapshot) | {"age_seconds": oldest.age_seconds}
        by_name = {state.value: count for state, count in counts.items()}
        why = closed or unreleased
        say_json({"counts": by_name, "past_lease": past_lease, "oldest_held": held, "closed": why})
    else:
        for state, count in counts.items():
            say(state.value, str(count))
        if past_lease:
            say(f"Past their lease: {past_lease}")
        if oldest:
            say(f"Oldest held: {_describe(oldest)}")
        _show.say_closed(closed)
        if unreleased:
            say(f"The journal is not open to all: {unreleased}.")
    return EXIT_HELD if counts[OperationState.QUARANTINED] or past_lease else EXIT_OK


def _describe(held: Look) -> str:
    snapshot, seconds = held.snapshot, held.age_seconds
    unit = next((unit for unit in "dhm" if seconds >= 2 * SECONDS_IN[unit]), "s")
    return (
        f"{snapshot.name}, {snapshot.state.value}, by pid {snapshot.pid} on {snapshot.host}, "
        f"last step {seconds // SECONDS_IN[unit]:.0f}{unit} ago"
    )
