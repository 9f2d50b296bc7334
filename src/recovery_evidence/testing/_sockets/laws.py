"""The laws, and the likely cause when one is broken."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import attrs

from ..._util.checks import wrong_type
from .case import Case, How
from .faults import Action, Sequel, Timing

Counts = dict[str, int]  # the commits of each effect
Commits = Callable[[str], int | Mapping[Any, int]]

THE_EFFECT = "The effect"  # the one effect of a `commits` that gives a plain number


class Diagnosis(Enum):
    # More commits than in a clean run.
    RESENT = auto()
    RESENT_BEFORE_LATE_COMMIT = auto()
    RESENT_AFTER_CONFLICT = auto()
    RESENT_AFTER_FAILED_LOOKUP = auto()
    STARTED_OVER = auto()
    STARTED_OVER_AFTER_READ = auto()
    OVERLAPPED = auto()
    UNMARKED = auto()
    REDONE_AFTER_RETURN = auto()
    REDONE_AFTER_ERROR = auto()
    REDONE_AFTER_KILL = auto()
    # Fewer, although `run` returned.
    FAILURE_IGNORED = auto()
    SKIPPED_AS_DONE = auto()
    TRIES_RAN_OUT = auto()
    # Wrong whatever the count is.
    EMPTIED = auto()
    NEVER_GAVE_UP = auto()
    # The count cannot be trusted.
    UNKNOWN_PATH = auto()


# A fault with a sequel is tried only if `run` withstood the fault alone, so the sequel is to blame.
_DUPLICATE_AFTER = {
    Sequel.KEY_IN_USE: Diagnosis.RESENT_AFTER_CONFLICT,
    Sequel.READS_REJECTED: Diagnosis.RESENT_AFTER_FAILED_LOOKUP,
    Sequel.READS_RESET: Diagnosis.RESENT_AFTER_FAILED_LOOKUP,
}


@attrs.frozen
class Breach:
    """A broken law. `effects` has each miscounted effect, with its commits and the clean run's."""

    case: Case
    diagnosis: Diagnosis
    effects: list[tuple[str, int, int]]


def ask_commits(commits: Commits, name: str) -> Counts:
    """The caller's own count. A case's name is taken out of the keys, so that cases compare."""
    answer = commits(name)
    numbers = answer.items() if isinstance(answer, Mapping) else [(THE_EFFECT, answer)]
    counts: Counts = {}
    for effect, number in numbers:
        if not isinstance(number, int) or isinstance(number, bool):
            wrong_type("commits' answer", number, "a number, or a mapping to numbers")
        if number < 0:
            raise ValueError("commits' answer: expected no negative number")
        if number:
            key = str(effect).replace(name, "{name}")
            counts[key] = counts.get(key, 0) + number
    return counts


def too_many(case: Case, counts: Counts, expected: Counts, target: str | None) -> Breach | None:
    """Nothing commits more often than in the clean run.

    `target` is the effect of the write that met the fault, if the protocol can tell.
    """
    effects = [
        (effect, number, expected.get(effect, 0))
        for effect, number in counts.items()
        if number > expected.get(effect, 0)
    ]
    if not effects:
        return None
    return Breach(
        case, _why_too_many(case, is_faulted_effect=target in (None, effects[0][0])), effects
    )


def _why_too_many(case: Case, *, is_faulted_effect: bool) -> Diagnosis:
    if case.script is None:
        return Diagnosis.REDONE_AFTER_RETURN
    fault = case.script.fault
    previous_call = case.endings[-2].how if len(case.endings) > 1 else None
    if fault.action is Action.OVERLAP and len(case.endings) == 2:
        return Diagnosis.OVERLAPPED
    if previous_call is How.RETURNED:
        return Diagnosis.REDONE_AFTER_RETURN
    if fault.sequel in _DUPLICATE_AFTER and is_faulted_effect:
        return _DUPLICATE_AFTER[fault.sequel]
    if previous_call is How.RAISED and case.has_used_journal:
        return Diagnosis.UNMARKED
    if fault.timing is Timing.LATE and is_faulted_effect:
        return Diagnosis.RESENT_BEFORE_LATE_COMMIT
    if previous_call is How.KILLED:
        return Diagnosis.REDONE_AFTER_KILL
    if previous_call is not None:
        return Diagnosis.REDONE_AFTER_ERROR
    if case.script.is_on_read:
        return Diagnosis.STARTED_OVER_AFTER_READ
    if fault.timing is not Timing.BEFORE and is_faulted_effect:
        return Diagnosis.RESENT
    return Diagnosis.STARTED_OVER


def too_few(case: Case, counts: Counts, expected: Counts) -> Breach | None:
    """If `run` returns, nothing has committed less often than in the clean run."""
    effects = [
        (effect, counts.get(effect, 0), number)
        for effect, number in expected.items()
        if counts.get(effect, 0) < number
    ]
    if not case.returns or not effects:
        return None
    if case.endings[0].how is not How.RETURNED:
        return Breach(case, Diagnosis.SKIPPED_AS_DONE, effects)
    if case.script is not None and case.script.fault.sequel is Sequel.OUTAGE:
        return Breach(case, Diagnosis.TRIES_RAN_OUT, effects)
    return Breach(case, Diagnosis.FAILURE_IGNORED, effects)


def bad_retry(case: Case) -> Breach | None:
    """A resend has all of its content, and the resends come to an end."""
    if case.emptied_effect is not None:
        return Breach(case, Diagnosis.EMPTIED, [(case.emptied_effect, 0, 0)])
    if case.has_outlasted_outage:
        return Breach(case, Diagnosis.NEVER_GAVE_UP, [(THE_EFFECT, 0, 0)])
    return None
