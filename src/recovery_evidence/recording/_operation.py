"""A handle on one effect's history."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, final

from .. import CleanupFacts, InterruptionEvidence, InterruptionKind
from .._bounds import MAX_ATTEMPTS, MAX_NAME_CHARS, MAX_RECEIPT_CHARS, MAX_TEXT_CHARS
from .._checks import check_int, check_text, check_type
from ._core import machine
from ._core.model import OperationState, Record, Step, Stored
from ._errors import StateConflictError
from ._history import AttemptRecord, history
from ._live.attempt import Watcher
from ._live.gate import Gate
from ._live.plan import Plan, check_watchers, lease_seconds
from ._reconcile import Question, check_hooks, reconcile
from ._recorder import Source
from ._snapshot import Found, Snapshot, snapshot_of
from ._threads import run_blocking


@final
class Operation:
    """One effect that must happen at most once. It holds no state: each read asks the journal."""

    __slots__ = ("_amendable", "_intent", "_name", "_source")

    def __init__(
        self, source: Source, name: str, intent: str | None, amendable: bool = False
    ) -> None:
        self._source = source
        self._name = name
        self._intent = intent
        self._amendable = amendable

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        _, slots = state  # pickles of release 0.2 call the source `_recorder`, and cannot amend
        source = slots.get("_source") or slots["_recorder"]
        amendable = slots.get("_amendable", False)
        Operation.__init__(self, source, slots["_name"], slots["_intent"], amendable)

    def __repr__(self) -> str:
        return f"<Operation {self._name!r}>"

    @property
    def name(self) -> str:
        return self._name

    @property
    def state(self) -> OperationState:
        return self._source.current().read(self._name).record.state

    @property
    def receipt(self) -> str | None:
        return self._source.current().read(self._name).record.receipt

    @property
    def evidence(self) -> InterruptionEvidence | None:
        """The last attempt's, with what was learnt since. None unless it was interrupted."""
        return self._source.current().read(self._name).record.evidence

    @property
    def history(self) -> tuple[AttemptRecord, ...]:
        """Every attempt, oldest first."""
        return history(self._source.current().events(self._name))

    def snapshot(self) -> Snapshot:
        """All that is current, from one atomic read."""
        return snapshot_of(self._name, self._source.current().read(self._name))

    def attempt(
        self, *watchers: Watcher, scope: str | None = None, lease: float | timedelta | None = None
    ) -> Gate:
        """Under `with` or `async with`: claim the next attempt, or raise `AttemptRefusedError`.

        The attempt is marked before its block runs, unless a watcher promises to mark. `lease`, in
        seconds, lets another caller fence it once that time is over. It is your promise that,
        until you mark, nothing that the block holds can act or get in another attempt's way.
        """
        if scope is not None:
            check_text("scope", scope, MAX_NAME_CHARS)
        check_watchers(watchers)
        seconds = lease_seconds(lease)
        plan = Plan(self._name, self._intent, scope, seconds, watchers, amendable=self._amendable)
        return Gate(self._source, plan)

    def reconcile(
        self,
        find: Callable[[Snapshot], Found[str | None] | None] | None = None,
        *,
        void: Callable[[Snapshot], bool] | None = None,
    ) -> OperationState:
        """End an expired lease, and ask the outside system about a quarantine. It runs no work.

        `find` answers `Found(receipt)` or None. None frees the operation only after a true `void`,
        which is your promise that the snapshot's reference will never commit from now on, and
        that `find` sees every commit.
        """
        check_hooks(find, void)
        question = Question(self._name, self._is_mine, find, void, _as_receipt)
        asking = reconcile(self._source.current(), question, blocking=True)
        return run_blocking(asking).stored.record.state

    def _is_mine(self, record: Record) -> bool:
        """A handle that names no intent speaks for every one, as an operator's does."""
        is_for_any = self._intent is None and not self._amendable
        return is_for_any or machine.has_intent(record, self._intent)

    def recover(
        self,
        *,
        attempt: int,
        kind: InterruptionKind,
        cleanup: CleanupFacts,
        note: str,
        revision: str | None = None,
    ) -> OperationState:
        """Close a running attempt whose owner is gone. The journal's mark gives the effect.

        With a snapshot's `revision`, any change since then is a `StateConflictError`.
        """
        check_int("attempt", attempt, 1, MAX_ATTEMPTS)
        check_type("kind", kind, InterruptionKind)
        check_type("cleanup", cleanup, CleanupFacts)
        check_text("note", note, MAX_TEXT_CHARS)
        finding = (attempt, kind, cleanup, note)
        return self._take(lambda record: machine.recover(record, self._name, *finding), revision)

    def resolve(
        self,
        *,
        attempt: int,
        committed: bool,
        note: str,
        cleanup: CleanupFacts | None = None,
        receipt: str | None = None,
        revision: str | None = None,
    ) -> OperationState:
        """End a quarantine with what someone found in the outside system.

        "Not committed" still goes through the rule, and `cleanup=None` keeps the recorded facts.
        With a snapshot's `revision`, any change since then is a `StateConflictError`.
        """
        check_int("attempt", attempt, 1, MAX_ATTEMPTS)
        check_type("committed", committed, bool)
        check_text("note", note, MAX_TEXT_CHARS)
        if cleanup is not None:
            check_type("cleanup", cleanup, CleanupFacts)
        if receipt is not None:
            check_text("receipt", receipt, MAX_RECEIPT_CHARS)
            if not committed:
                raise ValueError("receipt: expected none for an effect that was not committed")
        finding = (attempt, committed, note, cleanup, receipt)
        return self._take(lambda record: machine.resolve(record, self._name, *finding), revision)

    def correct_receipt(self, text: str, *, note: str, revision: str | None = None) -> None:
        check_text("receipt", text, MAX_RECEIPT_CHARS)
        check_text("note", note, MAX_TEXT_CHARS)
        self._take(lambda record: machine.correct_receipt(record, self._name, text, note), revision)

    def withdraw(self) -> OperationState:
        """Give the operation up for good, and fence its running attempt. Nothing is undone."""
        return self._take(lambda record: machine.withdraw(record, self._name), None)

    def _take(self, step: Callable[[Record], Step], revision: str | None) -> OperationState:
        if revision is not None:
            check_text("revision", revision, MAX_NAME_CHARS)

        def unless_changed(stored: Stored) -> Step:
            if revision is not None and revision != stored.revision:
                raise StateConflictError(
                    f"operation {self._name!r} has changed since revision {revision!r}: look again"
                )
            return step(stored.record)

        # A second withdrawal changes nothing, but the first may not have reached a standby.
        after, _ = self._source.current().take(self._name, unless_changed, confirm=True)
        return after.record.state


def _as_receipt(value: str | None) -> str | None:
    if value is not None:
        check_text("the receipt that find answered", value, MAX_RECEIPT_CHARS)
    return value
