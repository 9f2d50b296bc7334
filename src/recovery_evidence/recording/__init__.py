"""Turn a running attempt into evidence, and gate the next one."""

import sys

from .. import Interrupted
from .._util.public import publish
from ._attempt.attempt import Attempt, Mark, Watcher, current_attempt, manual, require_attempt
from ._core.model import OperationState
from ._deferred import DeferredJournal
from ._errors import (
    AlreadyCompletedError,
    AttemptInProgressError,
    AttemptRefusedError,
    AttemptSealedError,
    IntentMismatchError,
    JournalError,
    NotDoneError,
    QuarantinedError,
    StateConflictError,
    WithdrawnError,
)
from ._gate import Gate
from ._history import AttemptRecord, Note
from ._journal import Journal, MemoryJournal, PostgresJournal, SqliteJournal, open_journal
from ._operation import Operation
from ._snapshot import Found, Snapshot

__all__ = [
    "AlreadyCompletedError",
    "Attempt",
    "AttemptInProgressError",
    "AttemptRecord",
    "AttemptRefusedError",
    "AttemptSealedError",
    "DeferredJournal",
    "Found",
    "Gate",
    "IntentMismatchError",
    "Interrupted",
    "Journal",
    "JournalError",
    "Mark",
    "MemoryJournal",
    "NotDoneError",
    "Note",
    "Operation",
    "OperationState",
    "PostgresJournal",
    "QuarantinedError",
    "Snapshot",
    "SqliteJournal",
    "StateConflictError",
    "Watcher",
    "WithdrawnError",
    "current_attempt",
    "manual",
    "open_journal",
    "require_attempt",
]

publish(globals())

# Queues may hold pickled values of release 0.1, which name this module.
sys.modules[f"{__name__}._model"] = sys.modules[__name__]
