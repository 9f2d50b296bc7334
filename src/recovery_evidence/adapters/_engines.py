"""What a task engine should do about a task's error, as the journal sees it.

No answer here lets an effect through. A task that runs again still has to pass its gate.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from .. import InterruptionEvidence
from .._bounds import MAX_ATTEMPTS
from ..recording import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptRefusedError,
    AttemptSealedError,
    Journal,
    JournalError,
    OperationState,
    QuarantinedError,
    WithdrawnError,
)
from ..recording._for_engines import aftermaths, cancellation_behind, ended_an_attempt, matches

On = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], bool]


class Action(Enum):
    """Of several errors in a group, the first of these that any one needs is taken."""

    FAIL = auto()
    WAIT = auto()
    """Deliver it again later. The task is not at fault."""
    LEAVE = auto()
    """The error has nothing to do with the journal."""
    RETRY = auto()


class Answer(NamedTuple):
    action: Action
    error: BaseException
    """What to report: the journal's own word if it has one, and otherwise the task's error."""
    evidence: InterruptionEvidence | None = None

    @property
    def lease_left_seconds(self) -> float:
        if isinstance(self.error, AttemptInProgressError):
            return self.error.retry_after or 0.0
        return 0.0


class Judge:
    def __init__(self, journal: Journal, on: On) -> None:
        if not isinstance(journal, Journal):
            raise TypeError(f"journal: expected a Journal, got {type(journal).__name__}")
        journal.retry_if(on)  # checks `on` now, rather than at the first failure
        self.journal = journal
        self._on = on

    def answer(self, error: BaseException) -> Answer:
        """It may wait for the journal, but only if `concerns_a_journal(error)`."""
        try:
            return self._read(error, set())
        except JournalError as trouble:
            return Answer(Action.WAIT, trouble)

    def _read(self, error: BaseException, seen: set[int], is_inside: bool = False) -> Answer:
        """`is_inside` is for a member of a group that ended an attempt."""
        chain = _unwrap(error, seen)
        ended = next(filter(ended_an_attempt, chain), None)
        is_inside = is_inside or ended is not None
        attempts = [] if ended is None else aftermaths(self.journal, ended)
        for refusal, is_latest, _ in attempts:
            if refusal is not None:
                refusal.__cause__ = error
                # The next entry gets the stored result, or asks about a successor's quarantine.
                is_overtaken = isinstance(refusal, QuarantinedError) and not is_latest
                if is_overtaken or isinstance(refusal, AlreadyCompletedError):
                    return Answer(Action.WAIT, refusal)
                return self._take_at_its_word(refusal)

        # Each operation that the task entered is ready. One that it could not enter may not be.
        word = next(filter(_is_a_journals_word, chain), None)
        if word is not None and not (is_inside and isinstance(word, AttemptSealedError)):
            return self._take_at_its_word(word)
        members = [
            self._read(each, seen, is_inside)
            for each in _members(chain[-1])
            if id(each) not in seen
        ]
        worst = min(members, key=_urgency, default=Answer(Action.LEAVE, error))
        if worst.action in (Action.FAIL, Action.WAIT):
            return worst
        if word is not None and not attempts:
            # The group around it will judge, or a lost first claim left no trace of its attempt.
            return Answer(Action.RETRY, error)
        if ended is None or not attempts:
            return Answer(worst.action, error)
        if any(each.was_fenced for each in attempts):
            return Answer(Action.RETRY, error)
        # `retry_if` looks through one wrapper, and no further.
        wrappers = chain[: chain.index(ended)]
        if wrappers and not isinstance(ended, Exception):  # a cancellation counts as its timeout
            is_timeout = cancellation_behind(wrappers[-1]) is ended
            return Answer(self._ask_on(wrappers[-1]) if is_timeout else Action.LEAVE, error)
        return Answer(self._ask_on(error if len(wrappers) < 2 else ended), error)

    def _take_at_its_word(self, word: BaseException) -> Answer:
        """A refusal says all that matters, whichever journal gave it."""
        if isinstance(word, (JournalError, AttemptInProgressError)):
            return Answer(Action.WAIT, word)
        if isinstance(word, QuarantinedError):
            return Answer(Action.FAIL, word, word.evidence)
        if isinstance(word, WithdrawnError) and word.operation:
            with suppress(JournalError):  # a withdrawal is final, with or without its evidence
                seen = self.journal.operation(word.operation).snapshot()
                if seen.state is OperationState.WITHDRAWN:
                    return Answer(Action.FAIL, word, seen.evidence)
        elif type(word) is AttemptRefusedError and word.operation:
            # Either the name has used all its attempts, or a restored journal is not released.
            last = self.journal.operation(word.operation).snapshot().attempt
            if last is None or last.number < MAX_ATTEMPTS:
                return Answer(Action.WAIT, word)
        return Answer(Action.FAIL, word)

    def _ask_on(self, error: BaseException) -> Action:
        on, was_asked = self._on, False

        def ask(judged: Exception) -> bool:
            nonlocal was_asked
            was_asked = True
            return matches(on, judged) if isinstance(on, (type, tuple)) else on(judged)

        if self.journal.retry_if(ask)(error):
            return Action.RETRY
        # `retry_if` also says no, without asking, if the journal or the operation has just changed.
        is_final = was_asked or isinstance(error, AttemptRefusedError)
        return Action.FAIL if is_final else Action.WAIT


def concerns_a_journal(error: BaseException) -> bool:
    """If not, the answer is to leave the error alone. This reads no journal."""
    pending, seen = [error], set[int]()
    while pending:
        chain = _unwrap(pending.pop(), seen)
        if any(ended_an_attempt(each) or _is_a_journals_word(each) for each in chain):
            return True
        pending += (each for each in _members(chain[-1]) if id(each) not in seen)
    return False


def _unwrap(error: BaseException, seen: set[int]) -> list[BaseException]:
    """The error and what it wraps, as far as a group. `seen` keeps a cycle from going round.

    An error raised while a refusal was being handled is a new matter, unless it says `from`. An
    outage that an SDK wrapped without `from` is still an outage.
    """
    chain = [error]
    while True:
        seen.add(id(last := chain[-1]))
        inner = cancellation_behind(last) or last.__cause__
        if inner is None and isinstance(last.__context__, JournalError):
            inner = last.__context__
        if inner is None or id(inner) in seen or _members(last):
            return chain
        chain.append(inner)


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _is_a_journals_word(error: BaseException) -> bool:
    return isinstance(error, (AttemptRefusedError, JournalError))


def _urgency(answer: Answer) -> tuple[int, float]:
    return answer.action.value, -answer.lease_left_seconds
