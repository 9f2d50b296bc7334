"""A handle on one effect's history."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import final

from .. import CleanupFacts, InterruptionEvidence, InterruptionKind
from .._util.bounds import MAX_ATTEMPTS, MAX_NAME_CHARS, MAX_RECEIPT_CHARS, MAX_TEXT_CHARS
from .._util.checks import check_int, check_text, check_type
from ._attempt.attempt import Watcher
from ._attempt.plan import Plan, check_watchers, lease_seconds
from ._core import machine
from ._core.model import OperationState, Receipt, Record, Step, Stored
from ._errors import StateConflictError
from ._gate import Gate
from ._history import AttemptRecord, history
from ._reconcile import Question, check_hooks, reconcile
from ._snapshot import Found, Snapshot, snapshot_of
from ._storage.recorder import Source
from ._threads import run_blocking


@final
class Operation:
    """A handle on one effect that must happen at most once. `Journal.operation` gives it.

    It holds no state, so each property asks the journal again, and can raise `JournalError`.
    """

    __slots__ = ("_amendable", "_intent", "_name", "_source")

    def __init__(
        self, source: Source, name: str, intent: str | None, amendable: bool = False
    ) -> None:
        self._source = source
        self._name = name
        self._intent = intent
        self._amendable = amendable

    def __repr__(self) -> str:
        return f"<Operation {self._name!r}>"

    @property
    def name(self) -> str:
        """The name by which the journal knows it."""
        return self._name

    @property
    def state(self) -> OperationState:
        """Where it stands. A name that the journal has never seen is ready."""
        return self._source.current().read(self._name).record.state

    @property
    def receipt(self) -> str | None:
        """The text that was stored for its effect, or None."""
        return self._source.current().read(self._name).record.receipt_text

    @property
    def evidence(self) -> InterruptionEvidence | None:
        """The last attempt's evidence with what was learnt since, or None if it did not fail."""
        return self._source.current().read(self._name).record.evidence

    @property
    def history(self) -> tuple[AttemptRecord, ...]:
        """Every attempt, oldest first."""
        return history(self._source.current().events(self._name))

    def snapshot(self) -> Snapshot:
        """Read all that is current, at one moment.

        Returns:
            A value that later steps do not change.

        Raises:
            JournalError: The journal could not be read.
        """
        return snapshot_of(self._name, self._source.current().read(self._name))

    def attempt(
        self, *watchers: Watcher, scope: str | None = None, lease: float | timedelta | None = None
    ) -> Gate:
        """Gate a block of code, under `with` or `async with`.

        The block runs only if the operation is ready. If it ends well after a mark, the operation
        is completed. If it raises, the rule decides between ready and quarantined.

        Args:
            *watchers: What marks the block's effects, such as `manual` or a watched client. Unless
                one of them promises to, the attempt is marked before the block runs, and so every
                failure quarantines.
            scope: A label of your own for the evidence, such as a worker's or a session's id.
            lease: Seconds, or a `timedelta`, after which another caller may end this attempt. It is
                your promise that stopping the block before its first mark leaves nothing behind,
                such as a reservation or a lock. Without a lease, a dead worker's attempt stays
                running.

        Returns:
            A context manager that gives the `Attempt`. Nothing is read or written before it is
            entered.

        Raises:
            AttemptRefusedError: On entry, if the operation is not ready or has another intent. The
                subclass says why.
            AttemptSealedError: On exit, if the lease ran out and `void` may have cancelled the
                effect.
            JournalError: The claim or the end could not be stored.

        Example:
            >>> from recovery_evidence.recording import MemoryJournal, manual
            >>> operation = MemoryJournal().operation("charge-17")
            >>> with operation.attempt(manual) as attempt:
            ...     mark = attempt.begin_effect()
            ...     raise TimeoutError("no answer")
            Traceback (most recent call last):
            TimeoutError: no answer
            >>> operation.state
            <OperationState.QUARANTINED: 'quarantined'>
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

        Both hooks get the operation's `Snapshot`. If this handle was made with an intent, they are
        asked only while the operation has that intent. If the operation was stored without one,
        `find` alone is asked. Their answer is dropped if the operation changes meanwhile.

        Args:
            find: Answers `Found(receipt)` if the effect happened, which completes the operation,
                and otherwise None. None alone frees nothing, since the request may still be on its
                way.
            void: Cancels the snapshot's reference, before `find` is asked. True is your promise
                that this reference will never commit from now on, and that `find` sees every
                commit. None from `find` then counts as "not committed". If `void` raises, `find` is
                still asked, and the error comes out only if nothing is found.

        Returns:
            The state afterwards.

        Raises:
            TypeError: A hook gave another type of answer, or `void` came without `find`.
            JournalError: The journal could not be read or written.

        Example:
            >>> from contextlib import suppress
            >>> from recovery_evidence.recording import Found, MemoryJournal
            >>> operation = MemoryJournal().operation("charge-17")
            >>> with suppress(TimeoutError), operation.attempt():
            ...     raise TimeoutError
            >>> operation.reconcile(lambda held: Found("ch_1"))
            <OperationState.COMPLETED: 'completed'>
        """
        check_hooks(find, void)
        # A handle that names no intent speaks for every one, as an operator's does.
        is_for_any = self._intent is None and not self._amendable
        question = Question(self._name, self._intent, find, void, _as_receipt, is_for_any)
        asking = reconcile(self._source.current(), question, blocking=True)
        return run_blocking(asking).stored.record.state

    def recover(
        self,
        *,
        attempt: int,
        kind: InterruptionKind,
        cleanup: CleanupFacts,
        note: str,
        revision: str | None = None,
    ) -> OperationState:
        """End a running attempt whose process is gone. Its mark says whether it may have acted.

        Args:
            attempt: The number of the attempt that you looked at.
            kind: What interrupted it. With `UNKNOWN`, the operation is always quarantined.
            cleanup: The facts that you have confirmed.
            note: What you checked, for the history, in up to 1,024 characters.
            revision: A snapshot's revision. With it, any change since that snapshot is a conflict.

        Returns:
            READY or QUARANTINED, as the rule decides.

        Raises:
            StateConflictError: That attempt is not running, or the revision is out of date.
            JournalError: The journal could not be read or written.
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

        Args:
            attempt: The number of the attempt that you looked at.
            committed: Whether the effect happened. False is your promise that it also never will.
            note: What you checked, for the history, in up to 1,024 characters.
            cleanup: The facts that you have confirmed. None keeps the recorded ones.
            receipt: The text to store for a committed effect. For a `once` function, it is the
                result in its stored form.
            revision: A snapshot's revision. With it, any change since that snapshot is a conflict.

        Returns:
            COMPLETED for a committed effect. Otherwise the rule decides, so the operation stays
            quarantined while a cleanup fact is false.

        Raises:
            StateConflictError: It is not quarantined at that attempt, the revision is out of date,
                or you say "not committed" of an effect that an attempt has reported as done.
            ValueError: A receipt came with `committed=False`.
            JournalError: The journal could not be read or written.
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
        step = partial(
            machine.resolve,
            name=self._name,
            number=attempt,
            committed=committed,
            note=note,
            cleanup=cleanup,
            receipt=receipt,
        )
        return self._take(step, revision)

    def correct_receipt(self, text: str, *, note: str, revision: str | None = None) -> None:
        """Replace the receipt of a completed operation. It stays completed.

        Use it when a `once` function cannot replay its result, because the receipt is missing or
        has an older shape. The history keeps the old text beside your note.

        Args:
            text: The new receipt. For a `once` function, it is the result in its stored form.
            note: Why, for the history, in up to 1,024 characters.
            revision: A snapshot's revision. With it, any change since that snapshot is a conflict.

        Raises:
            StateConflictError: The operation is not completed, or the revision is out of date.
            JournalError: The journal could not be read or written.

        Example:
            >>> from recovery_evidence.recording import MemoryJournal
            >>> operation = MemoryJournal().operation("charge-17")
            >>> with operation.attempt():
            ...     pass
            >>> operation.correct_receipt("ch_1", note="from the provider's dashboard")
            >>> operation.receipt
            'ch_1'
        """
        check_text("receipt", text, MAX_RECEIPT_CHARS)
        check_text("note", note, MAX_TEXT_CHARS)
        self._take(lambda record: machine.correct_receipt(record, self._name, text, note), revision)

    def withdraw(self) -> OperationState:
        """Give the operation up for good. A running attempt can mark no more. Nothing is undone.

        Returns:
            WITHDRAWN.

        Raises:
            StateConflictError: The operation is completed.
            JournalError: The journal could not be read or written.
        """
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


def _as_receipt(value: str | None) -> Receipt | None:
    if value is None:
        return None
    check_text("the receipt that find answered", value, MAX_RECEIPT_CHARS)
    return Receipt(value)
