"""Turn a running attempt into evidence, and gate the next one."""

from ._attempt import Attempt, Mark, current_attempt, manual
from ._errors import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptRefusedError,
    AttemptSealedError,
    IntentMismatchError,
    Interrupted,
    JournalError,
    QuarantinedError,
    StateConflictError,
    WithdrawnError,
)
from ._history import AttemptRecord, Note
from ._journal import MemoryJournal, SqliteJournal
from ._model import OperationState
from ._operation import Operation

__all__ = [
    "AlreadyCompletedError",
    "Attempt",
    "AttemptInProgressError",
    "AttemptRecord",
    "AttemptRefusedError",
    "AttemptSealedError",
    "IntentMismatchError",
    "Interrupted",
    "JournalError",
    "Mark",
    "MemoryJournal",
    "Note",
    "Operation",
    "OperationState",
    "QuarantinedError",
    "SqliteJournal",
    "StateConflictError",
    "WithdrawnError",
    "current_attempt",
    "manual",
]
