"""How an operation is put to an operator."""

import shlex
from datetime import datetime

from .. import InterruptionEvidence, QuarantineReason, explain, wire
from ..recording import AttemptRecord, Operation, OperationState
from ._output import say, say_json

FACT_FLAGS = {
    "--context-closed": "its browser context or session is closed",
    "--resources-reclaimed": "nothing of the attempt is held or can still act",
    "--evidence-finalized": "the record of how it ended is whole",
}
_PROOF_OF_EFFECT = ("receipt", "late_receipt", "late_success")


def summary(operation: Operation, as_json: bool) -> None:
    state = operation.state
    # Each read asks the journal, and only a quarantine has reasons to list.
    evidence = operation.evidence if state is OperationState.QUARANTINED else None
    reasons = [reason.value for reason in _reasons(state, evidence)]
    if as_json:
        say_json({"operation": operation.name, "state": state.value, "reasons": reasons})
    else:
        say(state.value, operation.name, ",".join(reasons) or "-")


def details(operation: Operation, journal_path: str, as_json: bool) -> None:
    # The history is read first. If the operation moves on, the advice names an old attempt and
    # is refused, instead of naming a new one that nobody has seen.
    history = operation.history
    state, evidence, receipt = operation.state, operation.evidence, operation.receipt
    reasons = _reasons(state, evidence)
    advice = _advice(operation.name, journal_path, state, history, evidence)
    if as_json:
        say_json(
            {
                "operation": operation.name,
                "state": state.value,
                "receipt": receipt,
                "evidence": evidence and wire.to_dict(evidence),
                "reasons": [reason.value for reason in reasons],
                "history": [_attempt_as_json(attempt) for attempt in history],
                "next": [{"if": condition, "command": line} for condition, line in advice],
            }
        )
        return
    say(f"{operation.name}: {state.value}")
    if receipt is not None:
        say(f"Receipt: {receipt}")
    for attempt in history:
        _say_attempt(attempt)
    for reason in reasons:
        say(f"Held: {reason.value}. {reason.remedy}")
    for condition, line in advice:
        say(f"If {condition}:")
        say(f"  {line}")


def _reasons(
    state: OperationState, evidence: InterruptionEvidence | None
) -> tuple[QuarantineReason, ...]:
    return explain(evidence) if evidence and state is OperationState.QUARANTINED else ()


def _say_attempt(attempt: AttemptRecord) -> None:
    scope = "" if attempt.id.scope is None else f", scope {attempt.id.scope}"
    say(f"Attempt {attempt.id.number}, by pid {attempt.pid} on {attempt.host}{scope}")
    shown = 0
    for note in attempt.notes:
        kind = f" ({note.evidence.kind.value})" if note.evidence else ""
        text = "" if note.text is None else f": {note.text}"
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


def _advice(
    name: str,
    journal_path: str,
    state: OperationState,
    history: tuple[AttemptRecord, ...],
    evidence: InterruptionEvidence | None,
) -> list[tuple[str, str]]:
    def command(verb: str, *options: str) -> str:
        target = ["--", name] if name.startswith("-") else [name]
        words = ["recovery-evidence", verb, f"--journal={journal_path}", *options, *target]
        return " ".join(map(_quote, words))

    if state not in (OperationState.RUNNING, OperationState.QUARANTINED):
        return []
    give_up = ("it should never run again", command("withdraw"))
    if not history:
        return [
            give_up,
            (
                "no operation is missing from this restored journal",
                shlex.join(["recovery-evidence", "release", f"--journal={journal_path}"]),
            ),
        ]
    # A late result can add an attempt that a restored journal had lost. That one is not current.
    last = [history[0], *(each for each in history if each.notes[0].event == "started")][-1]
    finding = ("--attempt", str(last.id.number), "--note", "what you checked")
    if state is OperationState.RUNNING:
        gone = f"pid {last.pid} on {last.host} has exited, and nothing it started can still act"
        return [
            (gone, command("recover", *finding, "--kind", "process_exit", *FACT_FLAGS)),
            give_up,
        ]
    advice = [("the effect happened", command("resolve", *finding, "--committed"))]
    if not any(note.event in _PROOF_OF_EFFECT for attempt in history for note in attempt.notes):
        if evidence and evidence.recovery_complete:
            advice.append(("it did not", command("resolve", *finding, "--not-committed")))
        else:
            line = command("resolve", *finding, "--not-committed", *FACT_FLAGS)
            advice.append(("it did not, and you have confirmed the cleanup", line))
    return [*advice, give_up]


def _quote(word: str) -> str:
    """For a POSIX shell. Control characters are spelt out, so the line survives being printed."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
