"""How an operation is put to an operator."""

import shlex
from datetime import datetime

import attrs

from .. import QuarantineReason, explain, wire
from .._bounds import MAX_TEXT_CHARS
from ..recording import AttemptRecord, OperationState, Snapshot
from ..recording._for_command import Look
from ._output import say, say_json

# `reconcile` can turn a running operation into a quarantined one. It visits quarantines first, so
# that it meets no operation twice.
HELD = (OperationState.QUARANTINED, OperationState.RUNNING)

FACT_FLAGS = {
    "--context-closed": "its browser context or session is closed",
    "--resources-reclaimed": "nothing of the attempt is held or can still act",
    "--evidence-finalized": "the record of how it ended is whole",
}


def summary(snapshot: Snapshot, in_json: bool = False) -> None:
    if in_json:
        say_json(as_json(snapshot))
    else:
        reasons = ",".join(reason.value for reason in _reasons(snapshot))
        say(snapshot.state.value, snapshot.name, reasons or "-")


def as_json(snapshot: Snapshot) -> dict[str, object]:
    """All but the receipt."""
    return {
        "operation": snapshot.name,
        "state": snapshot.state.value,
        "reasons": [reason.value for reason in _reasons(snapshot)],
        "name": snapshot.name,
        "revision": snapshot.revision,
        "attempt": snapshot.attempt and attrs.asdict(snapshot.attempt),
        "reference": snapshot.reference,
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
    place: list[str],
    closed: str | None,
    in_json: bool,
) -> None:
    """`place` is the arguments that name the journal, and `closed` says why it takes no steps."""
    snapshot = seen.snapshot
    advice = [] if closed else _advice(seen, place)
    if in_json:
        more = {
            "receipt": snapshot.receipt,
            "history": [_attempt_as_json(attempt) for attempt in history],
            "next": [{"if": condition, "command": line} for condition, line in advice],
        }
        say_json(as_json(snapshot) | more)
        return
    say(f"{snapshot.name}: {snapshot.state.value}")
    if snapshot.receipt is not None:
        say(f"Receipt: {_shortened(snapshot.receipt)}")
    for attempt in history:
        _say_attempt(attempt)
    if snapshot.attempt and snapshot.state in HELD:
        say(f"Current: attempt {snapshot.attempt.number}, reference {snapshot.reference}")
    if snapshot.lease_ends_at:
        ends = "ended" if seen.is_past_lease else "ends"
        say(f"Its lease {ends} at {_time(snapshot.lease_ends_at)}")
    for reason in _reasons(snapshot):
        say(f"Held: {reason.value}. {reason.remedy}")
    for condition, line in advice:
        say(f"If {condition}:")
        say(f"  {line}")
    if not closed:
        for hint in _hints(snapshot, history):
            say(hint)
    say_closed(closed)


def _hints(snapshot: Snapshot, history: tuple[AttemptRecord, ...]) -> list[str]:
    """Advice in words. A printed command with a made-up receipt could be run as it stands."""
    if snapshot.state is OperationState.READY:
        return ["It is unfinished: send its task again, or give it up with `withdraw`."]
    if snapshot.state is OperationState.QUARANTINED and snapshot.attempt:
        return [
            "With --committed, add --receipt TEXT to store the result that later calls get.",
            "For a `once` function that is JSON, unless it returns str.",
            "The command `receipt` can also set it afterwards.",
        ]
    if snapshot.state is OperationState.COMPLETED and history:
        verb = "set" if snapshot.receipt is None else "correct"
        return [f"The command `receipt` can {verb} its result, with --revision {snapshot.revision}"]
    return []


def say_closed(why: str | None) -> None:
    if why:
        say(f"The journal takes no steps: {why}.")


def _reasons(snapshot: Snapshot) -> tuple[QuarantineReason, ...]:
    is_held = snapshot.state is OperationState.QUARANTINED
    return explain(snapshot.evidence) if snapshot.evidence and is_held else ()


def _shortened(text: str) -> str:
    if len(text) <= MAX_TEXT_CHARS:
        return text
    return f"{text[:MAX_TEXT_CHARS]}... ({len(text)} characters; --json has them all)"


def _say_attempt(attempt: AttemptRecord) -> None:
    scope = "" if attempt.id.scope is None else f", scope {attempt.id.scope}"
    say(f"Attempt {attempt.id.number}, by pid {attempt.pid} on {attempt.host}{scope}")
    shown = 0
    for note in attempt.notes:
        kind = f" ({note.evidence.kind.value})" if note.evidence else ""
        text = "" if note.text is None else f": {_shortened(note.text)}"
        say(f"  {_time(note.at)}  {note.event}{kind}{text}")
        for cause in note.evidence.causes[shown:] if note.evidence else ():
            message = f": {cause.message}" if cause.message else ""
            place = f" at {cause.stack[-1]}" if cause.stack else ""
            say(f"    {cause.name}{message}{place}")
            shown += 1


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


def _advice(seen: Look, place: list[str]) -> list[tuple[str, str]]:
    snapshot = seen.snapshot
    target = ["--", snapshot.name] if snapshot.name.startswith("-") else [snapshot.name]

    def command(verb: str, *words: str) -> str:
        return " ".join(map(_quote, ["recovery-evidence", verb, *place, *words]))

    if snapshot.state not in HELD:
        return []
    give_up = ("it should never run again", command("withdraw", *target))
    if snapshot.attempt is None:
        return [give_up, ("no operation is missing from this restored journal", command("release"))]

    def finding(verb: str, *words: str) -> str:
        assert snapshot.attempt is not None
        looked_at = ("--attempt", str(snapshot.attempt.number), "--revision", snapshot.revision)
        return command(verb, *looked_at, "--note", "what you checked", *words, *target)

    if snapshot.state is OperationState.RUNNING:
        owner = f"pid {snapshot.pid} on {snapshot.host}"
        gone = f"{owner} has exited, and nothing it started can still act"
        advice = [(gone, finding("recover", "--kind", "process_exit", *FACT_FLAGS))]
        if seen.is_past_lease:
            advice.append(("every expired lease should end now", command("reconcile")))
        return [*advice, give_up]
    advice = [("the effect happened", finding("resolve", "--committed"))]
    if not seen.known_committed:
        if snapshot.evidence and snapshot.evidence.recovery_complete:
            advice.append(("it did not", finding("resolve", "--not-committed")))
        else:
            line = finding("resolve", "--not-committed", *FACT_FLAGS)
            advice.append(("it did not, and you have confirmed the cleanup", line))
    return [*advice, give_up]


def _quote(word: str) -> str:
    """For a POSIX shell. Control characters are spelt out, so the line survives being printed."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
