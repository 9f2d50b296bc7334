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
from ..recording._for_engines import Aftermath, Reading, aftermaths, as_hook, read

On = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], bool]


class Action(Enum):
    """What the engine should do. If a group's errors need different ones, the earliest wins."""

    FAIL = auto()
    """Give up for good."""
    WAIT = auto()
    """Deliver it again later. The task is not at fault."""
    LEAVE = auto()
    """The error has nothing to do with the journal."""
    RETRY = auto()
    """The task failed safely, so the engine's own retry settings apply."""


class Answer(NamedTuple):
    action: Action
    error: BaseException
    """What to report: the journal's refusal or error if there is one, or else the task's error."""
    evidence: InterruptionEvidence | None = None

    @property
    def lease_left_seconds(self) -> float:
        if isinstance(self.error, AttemptInProgressError):
            return self.error.retry_after or 0.0
        return 0.0


class Judge:
    """Turns the errors of one journal's tasks into answers."""

    def __init__(self, journal: Journal, on: On) -> None:
        if not isinstance(journal, Journal):
            raise TypeError(f"journal: expected a Journal, got {type(journal).__name__}")
        self.journal = journal
        self._on_agrees = as_hook(on)

    def answer(self, error: BaseException) -> Answer:
        """It may wait for the journal, but only if `concerns_a_journal(error)`."""
        try:
            return self._answer(error, set(), is_inside_attempt=False)
        except JournalError as trouble:
            return Answer(Action.WAIT, trouble)

    def _answer(self, error: BaseException, seen: set[int], is_inside_attempt: bool) -> Answer:
        """`is_inside_attempt` is for a member of a group, when that group ended an attempt."""
        reading = read(error, seen)
        is_inside_attempt = is_inside_attempt or reading.ended is not None
        attempts = [] if reading.ended is None else aftermaths(self.journal, reading.ended)
        if (answer := self._answer_if_not_ready(error, attempts)) is not None:
            return answer

        # Each operation that the task entered is ready, but it may have been refused by another.
        # A sealed error inside an attempt is different: it only says that the attempt was fenced.
        refusal = reading.journal_error
        is_fence = is_inside_attempt and isinstance(refusal, AttemptSealedError)
        if refusal is not None and not is_fence:
            return self._answer_for_refusal(refusal)

        members = [
            self._answer(each, seen, is_inside_attempt)
            for each in reading.members
            if id(each) not in seen
        ]
        worst = min(members, key=_urgency, default=Answer(Action.LEAVE, error))
        if worst.action in (Action.FAIL, Action.WAIT):
            return worst
        if not attempts:
            # A fence that has no attempt here is in a group, which is judged in its turn. Or the
            # server lost the name's first claim, and with it every trace of the attempt.
            return Answer(Action.RETRY if is_fence else worst.action, error)
        if any(each.was_fenced for each in attempts):  # no fault of the task's, so `on` has no say
            return Answer(Action.RETRY, error)
        return Answer(self._action_for_safe_failure(reading), error)

    def _answer_if_not_ready(
        self, error: BaseException, attempts: list[Aftermath]
    ) -> Answer | None:
        """The answer for the outermost of these attempts whose operation is not ready."""
        for refusal, was_overtaken, _ in attempts:
            if refusal is not None:
                refusal.__cause__ = error
                # The next delivery gets the stored result. Or it asks the hooks about a quarantine
                # that another worker has had a hand in, and that this run could not settle.
                is_unsettled = was_overtaken and isinstance(refusal, QuarantinedError)
                if is_unsettled or isinstance(refusal, AlreadyCompletedError):
                    return Answer(Action.WAIT, refusal)
                return self._answer_for_refusal(refusal)
        return None

    def _answer_for_refusal(self, refusal: BaseException) -> Answer:
        """The type of a refusal or `JournalError` decides, whichever journal raised it."""
        if isinstance(refusal, (JournalError, AttemptInProgressError)):
            return Answer(Action.WAIT, refusal)
        if isinstance(refusal, QuarantinedError):
            return Answer(Action.FAIL, refusal, refusal.evidence)
        if isinstance(refusal, WithdrawnError) and refusal.operation:
            with suppress(JournalError):  # a withdrawal is final, with or without its evidence
                seen = self.journal.operation(refusal.operation).snapshot()
                if seen.state is OperationState.WITHDRAWN:
                    return Answer(Action.FAIL, refusal, seen.evidence)
        elif type(refusal) is AttemptRefusedError and refusal.operation:
            # Either the name has used all its attempts, or a restored journal is not released.
            last = self.journal.operation(refusal.operation).snapshot().attempt
            if last is None or last.number < MAX_ATTEMPTS:
                return Answer(Action.WAIT, refusal)
        return Answer(Action.FAIL, refusal)

    def _action_for_safe_failure(self, reading: Reading) -> Action:
        """Choose the exception to show to `on`. `retry_if` looks through only one wrapper."""
        ended, wrappers = reading.ended, reading.wrappers
        assert ended is not None
        if wrappers and not isinstance(ended, Exception):
            # A cancellation ended the attempt. That is a failure only if a timeout caused it.
            return self._ask_on(wrappers[-1]) if reading.is_timeout else Action.LEAVE
        return self._ask_on(wrappers[0] if len(wrappers) == 1 else ended)

    def _ask_on(self, error: BaseException) -> Action:
        was_asked = False

        def ask(judged: Exception) -> bool:
            nonlocal was_asked
            was_asked = True
            return self._on_agrees(judged)

        if self.journal.retry_if(ask)(error):
            return Action.RETRY
        # `retry_if` also says no, without asking, if the journal or the operation has just changed.
        is_final = was_asked or isinstance(error, AttemptRefusedError)
        return Action.FAIL if is_final else Action.WAIT


def concerns_a_journal(error: BaseException) -> bool:
    """If not, the answer is to leave the error alone. This reads no journal."""
    pending, seen = [error], set[int]()
    while pending:
        reading = read(pending.pop(), seen)
        if reading.ended is not None or reading.journal_error is not None:
            return True
        pending += (each for each in reading.members if id(each) not in seen)
    return False


def _urgency(answer: Answer) -> tuple[int, float]:
    return answer.action.value, -answer.lease_left_seconds
