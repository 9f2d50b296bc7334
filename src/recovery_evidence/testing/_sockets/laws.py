"""The two laws, and the likely cause when one is broken."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import attrs

from ..._checks import wrong_type
from .case import Case, How
from .faults import Timing

Counts = dict[str, int]  # the commits of each effect
Commits = Callable[[str], int | Mapping[Any, int]]

THE_EFFECT = "The effect"  # the one effect of a `commits` that gives a plain number


class Cause(Enum):
    # More commits than in a clean run.
    RESENT = auto()
    RESENT_BEFORE_LATE_COMMIT = auto()
    STARTED_OVER = auto()
    REDONE_AFTER_RETURN = auto()
    REDONE_AFTER_ERROR = auto()
    REDONE_AFTER_KILL = auto()
    # Fewer, although `run` returned.
    FAILURE_IGNORED = auto()
    SKIPPED_AS_DONE = auto()
    # The count cannot be trusted.
    UNKNOWN_PATH = auto()


@attrs.frozen
class Breach:
    """A broken law. `effects` has each miscounted effect, with its commits and the clean run's."""

    case: Case
    cause: Cause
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
    return Breach(case, _why_too_many(case, target in (None, effects[0][0])), effects)


def _why_too_many(case: Case, is_faulted_effect: bool) -> Cause:
    timing = case.script.fault.timing if case.script else None
    previous_call = case.endings[-2].how if len(case.endings) > 1 else None
    if previous_call is How.RETURNED:
        return Cause.REDONE_AFTER_RETURN
    if timing is Timing.LATE and is_faulted_effect:
        return Cause.RESENT_BEFORE_LATE_COMMIT
    if previous_call is not None:
        return Cause.REDONE_AFTER_KILL if previous_call is How.KILLED else Cause.REDONE_AFTER_ERROR
    return Cause.RESENT if timing is not Timing.BEFORE and is_faulted_effect else Cause.STARTED_OVER


def too_few(case: Case, counts: Counts, expected: Counts) -> Breach | None:
    """If `run` returns, nothing has committed less often than in the clean run."""
    endings = [ending.how for ending in case.endings]
    effects = [
        (effect, counts.get(effect, 0), number)
        for effect, number in expected.items()
        if counts.get(effect, 0) < number
    ]
    if How.RETURNED not in endings or not effects:
        return None
    is_first_call = endings[0] is How.RETURNED
    return Breach(case, Cause.FAILURE_IGNORED if is_first_call else Cause.SKIPPED_AS_DONE, effects)
