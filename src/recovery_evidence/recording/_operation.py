"""A handle on one effect's history."""

from typing import final

from .. import CleanupFacts, InterruptionEvidence, InterruptionKind
from .._bounds import MAX_ATTEMPTS, MAX_NAME_CHARS, MAX_TEXT_CHARS
from .._checks import check_int, check_text, check_type, wrong_type
from . import _machine
from ._gate import Gate, Watcher
from ._history import AttemptRecord, history
from ._model import OperationState
from ._raised import Describe
from ._store import Store, take_step


@final
class Operation:
    """One effect that must happen at most once. It holds no state: each read asks the journal."""

    __slots__ = ("_describe", "_intent", "_name", "_store")

    def __init__(
        self, store: Store, describe: Describe | None, name: str, intent: str | None
    ) -> None:
        self._store = store
        self._describe = describe
        self._name = name
        self._intent = intent

    def __repr__(self) -> str:
        return f"<Operation {self._name!r}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def state(self) -> OperationState:
        return self._store.load(self._name).state

    @property
    def receipt(self) -> str | None:
        return self._store.load(self._name).receipt

    @property
    def evidence(self) -> InterruptionEvidence | None:
        """The last attempt's, with what was learnt since. None unless it was interrupted."""
        return self._store.load(self._name).evidence

    @property
    def history(self) -> tuple[AttemptRecord, ...]:
        """Every attempt, oldest first."""
        return history(self._store.events(self._name))

    def attempt(self, *watchers: Watcher, scope: str | None = None) -> Gate:
        """Under `with` or `async with`: claim the next attempt, or raise `AttemptRefusedError`.

        The attempt is marked before its block runs, unless a watcher promises to mark.
        """
        if scope is not None:
            check_text("scope", scope, MAX_NAME_CHARS)
        for watcher in watchers:
            if not callable(watcher):
                wrong_type("watchers", watcher, "a watcher, such as `manual` or `watch(client)`")
        return Gate(self._store, self._describe, self._name, self._intent, scope, watchers)

    def recover(
        self, *, attempt: int, kind: InterruptionKind, cleanup: CleanupFacts, note: str
    ) -> OperationState:
        """Close a running attempt whose owner is gone. The journal's mark gives the effect."""
        check_int("attempt", attempt, 1, MAX_ATTEMPTS)
        check_type("kind", kind, InterruptionKind)
        check_type("cleanup", cleanup, CleanupFacts)
        check_text("note", note, MAX_TEXT_CHARS)
        name = self._name
        return take_step(
            self._store, name, _machine.recover, name, attempt, kind, cleanup, note
        ).state

    def resolve(
        self,
        *,
        attempt: int,
        committed: bool,
        note: str,
        cleanup: CleanupFacts | None = None,
        receipt: str | None = None,
    ) -> OperationState:
        """End a quarantine with what someone found in the outside system.

        "Not committed" still goes through the rule, and `cleanup=None` keeps the recorded facts.
        """
        check_int("attempt", attempt, 1, MAX_ATTEMPTS)
        check_type("committed", committed, bool)
        check_text("note", note, MAX_TEXT_CHARS)
        if cleanup is not None:
            check_type("cleanup", cleanup, CleanupFacts)
        if receipt is not None:
            check_text("receipt", receipt, MAX_TEXT_CHARS)
            if not committed:
                raise ValueError("receipt: expected none for an effect that was not committed")
        finding = (attempt, committed, note, cleanup, receipt)
        return take_step(self._store, self._name, _machine.resolve, self._name, *finding).state

    def withdraw(self) -> OperationState:
        """Give the operation up for good, and fence its running attempt. Nothing is undone."""
        return take_step(self._store, self._name, _machine.withdraw, self._name).state
