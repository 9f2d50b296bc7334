"""What only a running attempt's owner knows, and the steps by which it tells the journal.

Ground rules:
- Only this class changes its fields and its findings. Other modules may read the public ones, and
  call a method that says what happened.
- What happens in an attempt also counts for the attempts around it, which `chain` lists.
- Every write after the claim is made in a turn (`turns.py`), so the writes of nested attempts
  never overlap.
- An exception can arrive at any line, so each change can be made again without harm.
- When the journal cannot be reached, what is in memory still goes into the attempt's end.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum, auto
from functools import partial
from typing import NoReturn

from ... import Cause, CleanupFacts, InterruptionKind, TerminalCategory
from ..._util.bounds import MAX_NESTING
from .. import _process, _threads
from .._core import machine
from .._core.model import (
    ALL_FACTS,
    NO_FACTS,
    UNRECLAIMED,
    Claim,
    Ending,
    Event,
    Receipt,
    Record,
    Step,
    Stored,
)
from .._errors import AttemptRefusedError, AttemptSealedError, JournalError
from .._storage.recorder import Outbox, Recorder
from .findings import IRREFUTABLE_MARK, Findings
from .plan import Plan
from .turns import Turns

_UNKNOWN_NAME = Stored(machine.NEW)


class Phase(IntEnum):
    """How far an attempt has come. It only moves forward, and may skip steps."""

    ENTERING = auto()  # the claim is being made, or the watchers are being entered
    IN_BLOCK = auto()
    SEALED = auto()  # the block is over and no mark is granted, but watchers may be cleaning up
    ENDED = auto()  # nothing that is reported from now on goes into the attempt's end
    COMPLETED = auto()  # the journal has stored that end as a success


class Owner:
    """Making one reads and writes nothing. Methods that take `blocking` may wait for a journal."""

    def __init__(
        self,
        recorder: Recorder,
        plan: Plan,
        outer: "Owner | None",
        *,
        blocking: bool,
        is_statement_over: Callable[[], bool],
    ) -> None:
        self.recorder = recorder
        self.plan = plan
        self.blocking = blocking
        self._pid = _process.pid
        self._outers = [] if outer is None else outer.chain()
        if len(self._outers) >= MAX_NESTING:
            raise AttemptRefusedError(f"attempts nest at most {MAX_NESTING} deep", plan.name)
        self._turns: Turns = self._outers[-1]._turns if self._outers else Turns()
        self._turns.use_threads(recorder.threads)
        self.claim = Claim(
            operation=plan.name,
            number=1,
            scope=plan.scope,
            intent=plan.intent,
            token=int.from_bytes(os.urandom(8)) >> 1,
            host=_process.host,
            pid=self._pid,
            lease_seconds=plan.lease_seconds,
        )
        self._last_seen = _UNKNOWN_NAME
        self._is_statement_over = is_statement_over
        self._inners: set[Owner] = set()
        self._entry_mark = object()
        self.phase = Phase.ENTERING
        self.findings = Findings()
        self.has_promised_marks = False

        # What the journal knows of the attempt.
        self.was_claimed = False
        self.may_hold = False  # it may have our claim, and has not had our end
        self._is_unsure = False  # an exception may have hidden the outcome of a write
        self.was_overruled = False  # it took our success for a failure, as `void` had been asked

    def __repr__(self) -> str:
        return f"<Attempt {self.claim.number} of {self.claim.operation!r}>"

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that owns the attempt."""
        return self._pid != _process.pid

    @property
    def is_sealed(self) -> bool:
        return self.phase >= Phase.SEALED

    @property
    def has_ended(self) -> bool:
        return self.phase >= Phase.ENDED

    @property
    def has_completed(self) -> bool:
        return self.phase is Phase.COMPLETED

    def _advance(self, phase: Phase) -> None:
        if phase > self.phase:
            self.phase = phase

    @property
    def has_standing_mark(self) -> bool:
        return bool(self.findings.marks)

    @property
    def would_complete(self) -> bool:
        """Whether an end without an error would be a success."""
        return self.findings.has_returned or bool(self.findings.marks)

    @property
    def last_record(self) -> Record:
        """The operation as this owner's latest step left or found it."""
        return self._last_seen.record

    def chain(self) -> "list[Owner]":
        """This attempt and those around it, outermost first.

        Completed attempts are skipped: they never run again, whatever their leftover work does.
        """
        if not self._outers:
            return [] if self.has_completed else [self]
        return [each for each in (*self._outers, self) if not each.has_completed]

    # What others report. None of these writes to the journal.

    def note_promise(self) -> None:
        if self.phase is not Phase.ENTERING:
            raise RuntimeError("only a watcher can promise marks, and only on entry")
        self.has_promised_marks = True

    def note_block_began(self) -> None:
        self._advance(Phase.IN_BLOCK)

    def note_block_over(self) -> None:
        self._advance(Phase.SEALED)

    def note_kind(self, kind: InterruptionKind) -> None:
        self.findings.kind = kind

    def note_category(self, category: TerminalCategory) -> None:
        self.findings.category = category

    def note_hidden_failure(self, failure: Cause) -> None:
        self.findings.hidden_failure = self.findings.hidden_failure or failure

    def note_return(self, receipt: Receipt | None) -> None:
        """The function under `once` returned, and this is its result as it will be stored."""
        self.findings.result, self.findings.has_returned = receipt, True

    # The claim.

    async def start(self) -> None:
        for outer in self._outers:
            outer._inners.add(self)
        # An inner claim that waited behind a backlog would run out the lease of the outer attempt.
        threads, is_inner = self.recorder.threads, bool(self._outers)
        await _threads.call(threads, self.blocking, self._store_claim, urgent=is_inner)

    def _store_claim(self) -> None:
        guess, event = _UNKNOWN_NAME, None
        self._is_unsure = self.may_hold = True
        try:
            while event is None or event.name != "started":  # an expiry may come first
                guess, event = self.recorder.take(self.plan.name, self._claim_step, guess)
        except (AttemptRefusedError, JournalError):
            self.may_hold = False
            raise
        self._adopt(guess)

    def _claim_step(self, stored: Stored) -> Step:
        return machine.start(
            stored.record, self.claim, stored.age_seconds, amendable=self.plan.amendable
        )

    def _adopt(self, stored: Stored) -> None:
        assert stored.record.claim is not None
        self.claim, self._last_seen, self.was_claimed = stored.record.claim, stored, True
        self._is_unsure = False

    # Marks, receipts and facts.

    def read_reference(self) -> str:
        self.findings.was_reference_read = True
        return self.claim.reference()

    async def mark(self, mark: object, *, blocking: bool, is_weak: bool = False) -> None:
        """Make `mark`, which is any new object, stand for this attempt and those around it."""
        if self.is_inherited or self.is_sealed:
            self._refuse_mark()
        if not self.findings.was_reference_read:
            self.findings.escapes_void = True
        try:
            closed = await self._turns.take(self._store_mark, blocking=blocking, droppable=True)
            # A task can be cancelled while it awaits the write, and then sends nothing. So the mark
            # stands only once its caller has gone on. If another thread ends the attempt just now,
            # either that end sees the mark, or the second look sees that end.
            if not (closed := closed or self._find_closed()):
                self._let_stand(mark, is_weak=is_weak)
                closed = self._find_closed()
        except BaseException:
            self.refute(mark)  # the caller never got it, so its effect will not begin
            raise
        if closed is not None:
            closed._refuse_mark()

    async def mark_on_entry(self) -> None:
        """No watcher has promised to mark, so the whole block counts as an effect."""
        await self.mark(self._entry_mark, blocking=self.blocking)

    def refute_entry_mark(self) -> None:
        """None of the block's own code has run."""
        self.refute(self._entry_mark)

    def _store_mark(self, outbox: Outbox) -> "Owner | None":
        """Gives the attempt that is no longer open, if one is in the way."""
        if closed := self._find_closed():
            return closed
        for each in self.chain():
            if each.findings.unstored_facts:
                each._store_own_facts(outbox)
            step = partial(each._mark_step, voidable=each is self and self.findings.is_voidable)
            each._take(step, outbox, confirm=True)
        return None

    def _find_closed(self) -> "Owner | None":
        for each in (self, *reversed(self._outers)):
            if (each.is_inherited or each.is_sealed) and (each is self or not each.has_completed):
                return each
        return None

    def _let_stand(self, mark: object, *, is_weak: bool) -> None:
        for each in self.chain():
            if each is not self:
                each.findings.escapes_void = True
            each.findings.add_mark(mark, is_weak=is_weak)

    def strengthen(self, mark: object) -> None:
        """A weak mark has turned out to be for the attempt's own work."""
        self._let_stand(mark, is_weak=False)

    def _mark_step(self, stored: Stored, *, voidable: bool) -> Step:
        return machine.mark(stored.record, self.claim, voidable=voidable)

    def refute(self, mark: object) -> None:
        if not (self.is_inherited or self.has_ended):
            for each in self.chain():
                each.findings.marks.discard(mark)
                each.findings.weak_marks.discard(mark)

    def _refuse_mark(self) -> NoReturn:
        # A watcher that marks while it exits is reporting an effect that may already have begun.
        if not (self.is_inherited or self.has_ended):
            self.note_unmarked_effect()
        raise self._sealed_error()

    def note_unmarked_effect(self) -> None:
        """Count a mark that was not granted. It forbids a retry, but proves no success."""
        for each in self.chain():
            each.findings.has_unmarked_effect = each.findings.escapes_void = True
        self._turns.start(self._store_unmarked_effect, blocking=self.blocking)

    def _store_unmarked_effect(self, outbox: Outbox) -> None:
        for each in self.chain():
            each._take_if_possible(each._count_mark_step, outbox)

    def _count_mark_step(self, stored: Stored) -> Step:
        return machine.count_mark(stored.record, self.claim)

    async def set_receipt(self, text: str | None, *, blocking: bool) -> None:
        was_open = not (self.is_inherited or self.is_sealed)
        self.findings.has_receipt = True
        for each in (*self._outers, self):
            each.findings.marks.add(IRREFUTABLE_MARK)
            each.findings.escapes_void = True
        await self._turns.take(partial(self._store_receipt, text), blocking=blocking)
        if not was_open:
            self._refuse_mark()

    def _store_receipt(self, text: str | None, outbox: Outbox) -> None:
        for outer in self._outers:
            if outer.is_inherited:  # the parent process cannot see our memory, only the journal
                outer._take_if_possible(partial(outer._receipt_step, None), outbox)
            elif not outer.has_completed:
                outer._take_if_possible(outer._count_mark_step, outbox)
        self._take(partial(self._receipt_step, text), outbox)

    def _receipt_step(self, text: str | None, stored: Stored) -> Step:
        return machine.set_receipt(stored.record, self.claim, text)

    def check_not_ended(self) -> None:
        if self.is_inherited or self.has_ended:
            raise self._sealed_error()

    def lower(self, facts: CleanupFacts) -> None:
        """Lower the cleanup facts of this attempt and those around it.

        An expiry relies on the facts that the journal has, so under a lease they are stored now.
        """
        for each in self.chain():
            if (
                each.plan.lease_seconds
                and facts != ALL_FACTS
                and facts not in each.findings.lowered_facts
            ):
                each.findings.unstored_facts.add(facts)
            each.findings.lowered_facts.add(facts)
        if any(each.findings.unstored_facts for each in self.chain()):
            self._turns.start(self._store_facts, blocking=self.blocking or not self.is_sealed)

    def _store_facts(self, outbox: Outbox) -> None:
        for each in self.chain():
            try:
                each._store_own_facts(outbox)
            except JournalError:
                if not self.is_sealed:  # otherwise the end follows, and carries the facts
                    raise

    def _store_own_facts(self, outbox: Outbox) -> None:
        if self.may_hold and self.was_claimed:
            for facts in self.findings.unstored_facts.copy():
                self._take(partial(self._lower_step, facts), outbox)
                self.findings.unstored_facts.discard(facts)

    def _lower_step(self, facts: CleanupFacts, stored: Stored) -> Step:
        return machine.lower_facts(stored.record, self.claim, facts)

    # The end.

    async def end(self, kind: InterruptionKind, causes: tuple[Cause, ...], *, raised: bool) -> None:
        """Record the end. If an exception cuts this short, it can be called again."""
        self._advance(Phase.ENDED)
        if not self.may_hold:
            return
        if self._inners:
            self.lower(UNRECLAIMED)
        if not self.blocking:
            self.recorder.follow(self.claim.token)
        make_ending = partial(self.findings.ending, raised=raised, kind=kind, causes=causes)
        await self._turns.take(partial(self._store_end, make_ending), blocking=self.blocking)

    def _store_end(self, make_ending: Callable[[], Ending], outbox: Outbox) -> None:
        """The findings are read in the turn, so they include each mark that came before it."""
        if self.may_hold and (not self._is_unsure or self._still_holds()):
            ending = make_ending()
            self._is_unsure = True
            event = self._take(lambda seen: machine.end(seen.record, self.claim, ending), outbox)
            if event is not None and event.name == "completed":
                self._advance(Phase.COMPLETED)
            else:
                self.was_overruled = machine.overrules(self.last_record, self.claim, ending)
        self.may_hold = False

    def _still_holds(self) -> bool:
        """Ask the journal what became of a claim or an end that an exception cut short."""
        stored = self.recorder.read(self.claim.operation)
        if machine.holds(stored.record, self.claim):
            self._adopt(stored)
            return True
        return False

    @property
    def lost_its_success(self) -> bool:
        """The block ended well after a fence, and nothing shows that its work was done."""
        is_unproven = self.findings.has_returned and not (self.has_completed or self.findings.marks)
        return is_unproven or self.was_overruled

    def leave(self) -> None:
        """Always last, also if the end was never recorded."""
        if self.is_inherited:
            return
        self._advance(Phase.ENDED)
        for outer in self._outers:
            if self.may_hold:
                outer.findings.lowered_facts.add(NO_FACTS)
            outer._inners.discard(self)

    def is_abandoned(self) -> bool:
        """Whether an exception kept the gate's exit from running."""
        # `async with` drops its exit method before it awaits the call. Its statement then looks
        # over while the exit is running, and only the seal tells the two apart.
        return self._is_statement_over() and (self.blocking or not self.is_sealed)

    def abandon(self) -> None:
        """Give the attempt up without an end, since nothing is known of how its block ended."""
        self.findings.has_unmarked_effect = True
        self.leave()

    # Shared.

    def _take(
        self, step: Callable[[Stored], Step], outbox: Outbox, *, confirm: bool = False
    ) -> Event | None:
        self._last_seen, event = self.recorder.take(
            self.claim.operation, step, self._last_seen, outbox, confirm=confirm
        )
        return event

    def _take_if_possible(self, step: Callable[[Stored], Step], outbox: Outbox) -> None:
        with suppress(JournalError):
            self._take(step, outbox)

    def _sealed_error(self) -> AttemptSealedError:
        why = "has ended, so no effect may begin in its context"
        if self.is_inherited:
            why = "belongs to the process that this one forked from"
        return AttemptSealedError(f"{self!r} {why}", self.claim.operation)
