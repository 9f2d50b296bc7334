"""How an operation is put to an operator.

Any line may be pasted into a shell. A command is refused once the operation has changed, and holds
no made-up value. In every other line, users' text is quoted so that it runs nothing.
"""

import argparse
from datetime import datetime
from functools import partial

import attrs

from .. import Cause, QuarantineReason, explain, wire
from .._capture import callers_frame
from .._util.bounds import MAX_TEXT_CHARS
from ..recording import AttemptRecord, OperationState, Snapshot
from ..recording._internal import Look
from ._location import command_line
from ._output import inert, say, say_json

HELD = (OperationState.QUARANTINED, OperationState.RUNNING)

FACT_FLAGS = {
    "--context-closed": "its connections, sessions and transactions are closed",
    "--resources-reclaimed": "nothing of the attempt is held or can still act",
    "--evidence-finalized": "the record of how it ended is whole",
}


def summary(snapshot: Snapshot) -> None:
    reasons = ",".join(reason.value for reason in _reasons(snapshot))
    say(snapshot.state.value, inert(snapshot.name), reasons or "-")


def as_json(seen: Look) -> dict[str, object]:
    """All but the receipt."""
    snapshot = seen.snapshot
    return {
        "operation": snapshot.name,
        "state": snapshot.state.value,
        "reasons": [reason.value for reason in _reasons(snapshot)],
        "name": snapshot.name,
        "revision": snapshot.revision,
        "attempt": snapshot.attempt and attrs.asdict(snapshot.attempt),
        "reference": None if seen.never_read_reference else snapshot.reference,
        "marked": snapshot.marked,
        "evidence": snapshot.evidence and wire.to_dict(snapshot.evidence),
        "host": snapshot.host,
        "pid": snapshot.pid,
        "changed_at": snapshot.changed_at and _time(snapshot.changed_at),
        "lease_ends_at": snapshot.lease_ends_at and _time(snapshot.lease_ends_at),
    }


def details(
    seen: Look,
    history: tuple[AttemptRecord, ...],
    closed: str | None,
    arguments: argparse.Namespace,
) -> None:
    """`closed` says why the journal takes no steps. No advice is of use then."""
    snapshot = seen.snapshot
    advice = [] if closed else _advice(seen, arguments)
    if arguments.json:
        more = {
            "receipt": snapshot.receipt,
            "history": [_attempt_as_json(attempt) for attempt in history],
            "next": [{"if": condition, "command": line} for condition, line in advice],
        }
        say_json(as_json(seen) | more)
        return
    say(f"{inert(snapshot.name)}: {snapshot.state.value}")
    if snapshot.receipt is not None:
        say(f"Receipt: {_shortened(snapshot.receipt)}")
    for attempt in history:
        _say_attempt(attempt)
    if snapshot.attempt and snapshot.state in HELD:
        say(f"Current: attempt {snapshot.attempt.number}, {_reference(seen)}")
    if snapshot.lease_ends_at:
        ends = "ended" if seen.is_past_lease else "ends"
        say(f"Its lease {ends} at {_time(snapshot.lease_ends_at)}")
    for reason in _reasons(snapshot):
        say(f"Held: {reason.value}. {reason.remedy}")
    for condition, line in advice:
        say(f"If {condition}:")
        say(f"  {line}")
    if closed:
        say(f"The journal takes no steps: {closed}.")
    elif history:
        say_what_is_left(snapshot, arguments)


def say_what_is_left(snapshot: Snapshot, arguments: argparse.Namespace) -> None:
    if snapshot.state is OperationState.READY:
        say("It is unfinished: send its task again. Nothing runs it by itself.")
    elif snapshot.state is OperationState.QUARANTINED:
        say("With --committed, add --receipt TEXT to store the result that later calls get.")
        say("Write it as JSON, unless the function returns str.")
    elif snapshot.state is OperationState.COMPLETED and snapshot.receipt is None:
        say("No result is stored. That is in order for a function that returns None.")
        say("A once function that returns a value raises when it is called again.")
        say(
            "To store one, add it to the end of this line, as JSON unless the function returns str:"
        )
        words = ("--revision", snapshot.revision, "--note", "no result was stored")
        say(f"  {command_line(arguments, 'receipt', *words, name=snapshot.name)}")


def _reference(seen: Look) -> str:
    if seen.never_read_reference:
        return "which sent no reference. Search the outside system by the data of the work itself."
    return f"reference {seen.snapshot.reference}. It can be found only if your code sent it."


def _reasons(snapshot: Snapshot) -> tuple[QuarantineReason, ...]:
    is_held = snapshot.state is OperationState.QUARANTINED
    return explain(snapshot.evidence) if snapshot.evidence and is_held else ()


def _shortened(text: str) -> str:
    if len(text) <= MAX_TEXT_CHARS:
        return inert(text)
    return f"{inert(text[:MAX_TEXT_CHARS])}... ({len(text)} characters; --json has them all)"


def _say_attempt(attempt: AttemptRecord) -> None:
    scope = "" if attempt.id.scope is None else f", scope {inert(attempt.id.scope)}"
    say(f"Attempt {attempt.id.number}, by pid {attempt.pid} on {inert(attempt.host)}{scope}")
    shown: list[Cause] = []  # a later note repeats the causes of the earlier ones
    for note in attempt.notes:
        kind = f" ({note.evidence.kind.value})" if note.evidence else ""
        text = "" if note.text is None else f": {_shortened(note.text)}"
        say(f"  {_time(note.at)}  {note.event}{kind}{text}")
        causes = note.evidence.causes if note.evidence else ()
        for cause in [each for each in causes if each not in shown]:
            message = f": {inert(cause.message)}" if cause.message else ""
            place = f" at {inert(frame)}" if (frame := callers_frame(cause.stack)) else ""
            say(f"    - {inert(cause.name)}{message}{place}")
            shown.append(cause)


def _attempt_as_json(attempt: AttemptRecord) -> dict[str, object]:
    return {
        "attempt": attempt.id.number,
        "scope": attempt.id.scope,
        "intent": attempt.id.intent,
        "notes": [
            {
                "event": note.event,
                "at": _time(note.at),
                "host": note.host,
                "pid": note.pid,
                "text": note.text,
                "evidence": note.evidence and wire.to_dict(note.evidence),
            }
            for note in attempt.notes
        ],
    }


def _time(at: datetime) -> str:
    return at.isoformat(timespec="milliseconds")


def _advice(seen: Look, arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Pairs of a condition and the command to run if it holds."""
    snapshot, command = seen.snapshot, partial(command_line, arguments)
    if snapshot.state in (OperationState.COMPLETED, OperationState.WITHDRAWN):
        return []
    withdraw = command("withdraw", "--revision", snapshot.revision, name=snapshot.name)
    give_up = ("it should never run again", withdraw)
    if snapshot.state is OperationState.READY:
        return [give_up]
    if snapshot.attempt is None:
        return [give_up, ("no operation is missing from this restored journal", command("release"))]
    looked_at = ("--attempt", str(snapshot.attempt.number), "--revision", snapshot.revision)

    def finding(condition: str, verb: str, *words: str) -> tuple[str, str]:
        return condition, command(verb, *looked_at, "--note", condition, *words, name=snapshot.name)

    if snapshot.state is OperationState.RUNNING:
        owner = f"pid {snapshot.pid} on {inert(str(snapshot.host))}"
        gone = f"{owner} has exited, and nothing it started can still act"
        advice = [finding(gone, "recover", "--kind", "process_exit", *FACT_FLAGS)]
        if seen.is_past_lease:
            advice.append(("every expired lease should end now", command("reconcile")))
        return [*advice, give_up]
    advice = [finding("the effect happened", "resolve", "--committed")]
    if not seen.known_committed:
        condition, words = "the effect did not happen and cannot any more", ["--not-committed"]
        if not (snapshot.evidence and snapshot.evidence.recovery_complete):
            condition += ", and the cleanup is confirmed"
            words += FACT_FLAGS
        advice.append(finding(condition, "resolve", *words))
    return [*advice, give_up]
