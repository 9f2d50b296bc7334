"""What a task engine should do about a task's error, as the journal sees it.

No ruling here lets an effect through. A task that runs again still has to pass its gate.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from .. import InterruptionEvidence
from .._util.bounds import MAX_ATTEMPTS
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
from ..recording._internal import Aftermath, Reading, aftermaths, as_hook, read

On = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Exception], bool]


class Move(Enum):
    """What the engine should do. If a group's errors need different ones, the earliest wins."""

    FAIL = auto()
    """Give up for good."""
    WAIT = auto()
    """Deliver it again later. The task is not at fault."""
    LEAVE = auto()
    """The error has nothing to do with the journal."""
    RETRY = auto()
    """The task failed safely, so the engine's own retry settings apply."""


class Ruling(NamedTuple):
    move: Move
    error: BaseException
    """What to report: the journal's refusal or error if there is one, or else the task's error."""
    evidence: InterruptionEvidence | None = None

    @property
    def lease_left_seconds(self) -> float:
        if isinstance(self.error, AttemptInProgressError):
            return self.error.retry_after or 0.0
        return 0.0


class Judge:
    """Turns the errors of one journal's tasks into rulings."""

    def __init__(self, journal: Journal, on: On) -> None:
        if not isinstance(journal, Journal):
            raise TypeError(f"journal: expected a Journal, got {type(journal).__name__}")
        self.journal = journal
        self._on_agrees = as_hook(on)

    def ruling(self, error: BaseException) -> Ruling:
        """This reads the journal, and so may block, only if `concerns_a_journal(error)`."""
        try:
            return self._ruling(error, set(), is_inside_attempt=False)
        except JournalError as trouble:
            return Ruling(Move.WAIT, trouble)

    def _ruling(self, error: BaseException, seen: set[int], is_inside_attempt: bool) -> Ruling:
        """`is_inside_attempt` is for a member of a group, when that group ended an attempt."""
        reading = read(error, seen)
        is_inside_attempt = is_inside_attempt or reading.ended is not None
        attempts = [] if reading.ended is None else aftermaths(self.journal, reading.ended)
        if (ruling := self._ruling_if_not_ready(error, attempts)) is not None:
            return ruling

        # Every operation that the task entered is ready, but another may have refused it entry.
        # A sealed error inside an attempt is no such refusal: it says that the attempt was fenced.
        refusal = reading.journal_error
        is_fence = is_inside_attempt and isinstance(refusal, AttemptSealedError)
        if refusal is not None and not is_fence:
            return self._ruling_for_refusal(refusal)

        members = [
            self._ruling(each, seen, is_inside_attempt)
            for each in reading.members
            if id(each) not in seen
        ]
        worst = min(members, key=_urgency, default=Ruling(Move.LEAVE, error))
        if worst.move in (Move.FAIL, Move.WAIT):
            return worst
        if not attempts:
            # The attempt was fenced, but we found no record of it. Either this error is one member
            # of a group, and the caller looks up the group's attempt, or a crash of the server lost
            # the claim. The task is not at fault in either case.
            return Ruling(Move.RETRY if is_fence else worst.move, error)
        if any(each.was_fenced for each in attempts):  # no fault of the task's, so `on` has no say
            return Ruling(Move.RETRY, error)
        return Ruling(self._move_for_safe_failure(reading), error)

    def _ruling_if_not_ready(
        self, error: BaseException, attempts: list[Aftermath]
    ) -> Ruling | None:
        """The ruling for the outermost of these attempts whose operation is not ready."""
        for refusal, was_overtaken, _ in attempts:
            if refusal is not None:
                refusal.__cause__ = error
                # If another worker completed the operation, the next delivery gets its result. If
                # it quarantined the operation, the next delivery can ask `find` about that.
                is_unsettled = was_overtaken and isinstance(refusal, QuarantinedError)
                if is_unsettled or isinstance(refusal, AlreadyCompletedError):
                    return Ruling(Move.WAIT, refusal)
                return self._ruling_for_refusal(refusal)
        return None

    def _ruling_for_refusal(self, refusal: BaseException) -> Ruling:
        """The type of a refusal or `JournalError` decides, whichever journal raised it."""
        if isinstance(refusal, (JournalError, AttemptInProgressError)):
            return Ruling(Move.WAIT, refusal)
        if isinstance(refusal, QuarantinedError):
            return Ruling(Move.FAIL, refusal, refusal.evidence)
        if isinstance(refusal, WithdrawnError) and refusal.operation:
            with suppress(JournalError):  # a withdrawal is final, with or without its evidence
                seen = self.journal.operation(refusal.operation).snapshot()
                if seen.state is OperationState.WITHDRAWN:
                    return Ruling(Move.FAIL, refusal, seen.evidence)
        elif type(refusal) is AttemptRefusedError and refusal.operation:
            # Either the name has used all its attempts, or a restored journal is not released.
            last = self.journal.operation(refusal.operation).snapshot().attempt
            if last is None or last.number < MAX_ATTEMPTS:
                return Ruling(Move.WAIT, refusal)
        return Ruling(Move.FAIL, refusal)

    def _move_for_safe_failure(self, reading: Reading) -> Move:
        """Choose the exception to show to `on`. `retry_if` looks through only one wrapper."""
        ended, wrappers = reading.ended, reading.wrappers
        assert ended is not None
        if wrappers and not isinstance(ended, Exception):
            # A cancellation ended the attempt. That is a failure only if a timeout caused it.
            return self._ask_on(wrappers[-1]) if reading.is_timeout else Move.LEAVE
        return self._ask_on(wrappers[0] if len(wrappers) == 1 else ended)

    def _ask_on(self, error: BaseException) -> Move:
        was_asked = False

        def ask(judged: Exception) -> bool:
            nonlocal was_asked
            was_asked = True
            return self._on_agrees(judged)

        if self.journal.retry_if(ask)(error):
            return Move.RETRY
        # If the operation changed a moment ago, `retry_if` says no without asking `on`. The next
        # delivery will see how it stands.
        is_final = was_asked or isinstance(error, AttemptRefusedError)
        return Move.FAIL if is_final else Move.WAIT


def concerns_a_journal(error: BaseException) -> bool:
    """Whether the error ended an attempt or came from a journal. This reads no journal."""
    pending, seen = [error], set[int]()
    while pending:
        reading = read(pending.pop(), seen)
        if reading.ended is not None or reading.journal_error is not None:
            return True
        pending += (each for each in reading.members if id(each) not in seen)
    return False


def _urgency(ruling: Ruling) -> tuple[int, float]:
    return ruling.move.value, -ruling.lease_left_seconds
