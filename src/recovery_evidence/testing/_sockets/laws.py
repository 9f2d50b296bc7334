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
    if len(case.endings) > 1:
        cause = {
            How.RETURNED: Cause.REDONE_AFTER_RETURN,
            How.RAISED: Cause.REDONE_AFTER_ERROR,
            How.KILLED: Cause.REDONE_AFTER_KILL,
        }[case.endings[-2].how]
    elif case.script is None:
        cause = Cause.RESENT
    elif case.script.fault.timing is Timing.BEFORE or target not in (None, effects[0][0]):
        cause = Cause.STARTED_OVER
    elif case.script.fault.timing is Timing.LATE:
        cause = Cause.RESENT_BEFORE_LATE_COMMIT
    else:
        cause = Cause.RESENT
    return Breach(case, cause, effects)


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
