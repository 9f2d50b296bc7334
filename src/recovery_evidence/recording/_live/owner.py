"""What only a running attempt's owner knows, and the steps by which it tells the journal.

Its marks, lowered facts and inner attempts are sets. Adding to one and discarding from one need no
lock, and mean the same if an exception cuts them short and they are done again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import NoReturn

from ... import Cause, CleanupFacts, InterruptionKind, TerminalCategory
from ..._bounds import MAX_STANDING_MARKS
from .. import _process, _threads
from .._core import machine
from .._core.facts import ALL_FACTS, NO_FACTS, UNRECLAIMED, intersect
from .._core.model import Claim, Ending, Event, OperationState, Step, Stored
from .._errors import AttemptRefusedError, AttemptSealedError, JournalError
from .._recorder import Outbox, Recorder
from .nest import Nest
from .plan import Plan

_BEYOND_REFUTING = object()  # the mark that stands for a receipt
_UNKNOWN_NAME = Stored(machine.NEW)


class Owner:
    """Making one reads and writes nothing. Methods that take `blocking` may wait for a journal."""

    def __init__(
        self,
        recorder: Recorder,
        plan: Plan,
        outer: "Owner | None",
        blocking: bool,
        is_statement_over: Callable[[], bool],
    ) -> None:
        self.recorder = recorder
        self.plan = plan
        self.blocking = blocking
        self.pid = _process.pid
        self.nest = Nest(plan.name, outer, recorder.threads)
        token, lease = int.from_bytes(os.urandom(8)) >> 1, plan.lease_seconds
        self.claim = Claim(
            plan.name, 1, plan.scope, plan.intent, token, _process.host, self.pid, lease
        )
        self._last_seen = _UNKNOWN_NAME
        self._is_statement_over = is_statement_over

        # How far the attempt has come. None of these turns false again.
        self.was_claimed = False
        self.has_opened = False
        self.is_sealed = False  # the block is over, though its watchers may still be cleaning up
        self.has_ended = False
        self.has_completed = False

        self.may_hold = False  # the journal may have our claim, and has not had our end
        self._unsure = False  # an exception may have hidden the outcome of a write

        # What watchers, adapters and `once` have said.
        self.promised = False
        self.kind: InterruptionKind | None = None
        self.category: TerminalCategory | None = None
        self.first_cause: Cause | BaseException | None = None
        self.returned = False
        self.result: str | None = None

        # What is known of its effects.
        self.was_marked = False
        self._doubted = False
        self._reference_was_read = False
        self._escapes_void = False  # some effect cannot have carried the reference
        self._marks: set[object] = set()
        self._lowered: set[CleanupFacts] = set()
        self._untold: set[CleanupFacts] = set()  # lowered under a lease, and not stored yet
        self._inners: set[Owner] = set()

    def __repr__(self) -> str:
        return f"<Attempt {self.claim.number} of {self.claim.operation!r}>"

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that owns the attempt."""
        return self.pid != _process.pid

    def chain(self) -> "list[Owner]":
        return self.nest.chain(self)

    # The claim.

    async def start(self) -> None:
        for outer in self.nest.outers:
            outer._inners.add(self)
        await _threads.call(self.recorder.threads, self.blocking, self._store_claim)

    def _store_claim(self) -> None:
        first, guess, event = self.claim, _UNKNOWN_NAME, None
        self._unsure = self.may_hold = True
        try:
            while event is None or event.name != "started":  # an expiry may come first
                guess, event = self.recorder.take(
                    first.operation,
                    lambda stored: machine.start(stored.record, first, stored.age_seconds),
                    guess,
                )
        except (AttemptRefusedError, JournalError):
            self.may_hold = False
            raise
        self._adopt(guess)

    def _adopt(self, stored: Stored) -> None:
        assert stored.record.claim is not None
        self.claim, self._last_seen, self.was_claimed = stored.record.claim, stored, True
        self._unsure = False

    # Marks, receipts and facts.

    def read_reference(self) -> str:
        self._reference_was_read = True
        return self.claim.reference()

    @property
    def _voidable(self) -> bool:
        return self._reference_was_read and not self._escapes_void

    async def mark(self, mark: object, blocking: bool) -> None:
        """Make `mark`, which is any new object, stand for this attempt and those around it."""
        if self.is_inherited or self.is_sealed:
            self._refuse_mark()
        if not self._reference_was_read:
            self._escapes_void = True
        try:
            closed = await self.nest.turns.take(partial(self._store_mark, mark, blocking), blocking)
            # An awaited mark stands only once its task goes on, which a cancelled one never does.
            if not (blocking or closed or (closed := self._find_closed())):
                self._let_stand(mark)
                closed = self._find_closed()  # an end in another thread may just have missed it
        except BaseException:
            self.refute(mark)  # the caller never got it, so its effect will not begin
            raise
        if closed is not None:
            closed._refuse_mark()

    def _store_mark(self, mark: object, stands: bool, outbox: Outbox) -> "Owner | None":
        """Gives the attempt that is no longer open, if one is in the way."""
        if closed := self._find_closed():
            return closed
        for each in self.chain():
            each.was_marked = True
            if each._untold:
                each._tell_facts(outbox)
            voidable = each is self and self._voidable
            each._take(partial(each._ask_for_mark, voidable), outbox, confirm=True)
        if stands:
            self._let_stand(mark)
        return None

    def _find_closed(self) -> "Owner | None":
        for each in (self, *reversed(self.nest.outers)):
            if (each.is_inherited or each.is_sealed) and (each is self or not each.has_completed):
                return each
        return None

    def _let_stand(self, mark: object) -> None:
        for each in self.chain():
            if each is not self:
                each._escapes_void = True
            each._marks.add(mark if len(each._marks) < MAX_STANDING_MARKS else _BEYOND_REFUTING)

    def _ask_for_mark(self, voidable: bool, stored: Stored) -> Step:
        return machine.mark(stored.record, self.claim, voidable)

    def refute(self, mark: object) -> None:
        if not (self.is_inherited or self.has_ended):
            for each in self.chain():
                each._marks.discard(mark)

    def _refuse_mark(self) -> NoReturn:
        if not (self.is_inherited or self.has_ended):
            self.doubt()
        raise self._sealed()

    def doubt(self) -> None:
        """Count a mark that was not granted. It forbids a retry, but proves no success."""
        for each in self.chain():
            each._doubted = each.was_marked = each._escapes_void = True
        self.nest.turns.start(self._store_doubt, self.blocking)

    def _store_doubt(self, outbox: Outbox) -> None:
        for each in self.chain():
            each._take_if_possible(each._count_mark, outbox)

    def _count_mark(self, stored: Stored) -> Step:
        return machine.count_mark(stored.record, self.claim)

    async def set_receipt(self, text: str | None, blocking: bool) -> None:
        was_open = not (self.is_inherited or self.is_sealed)
        for each in (*self.nest.outers, self):
            each._marks.add(_BEYOND_REFUTING)
            each.was_marked = each._escapes_void = True
        await self.nest.turns.take(partial(self._store_receipt, text), blocking)
        if not was_open:
            self._refuse_mark()

    def _store_receipt(self, text: str | None, outbox: Outbox) -> None:
        for outer in self.nest.outers:
            if outer.is_inherited:  # its owner cannot see our memory, but can see a receipt
                outer._take_if_possible(partial(outer._set_receipt, None), outbox)
            elif not outer.has_completed:
                outer._take_if_possible(outer._count_mark, outbox)
        self._take(partial(self._set_receipt, text), outbox)

    def _set_receipt(self, text: str | None, stored: Stored) -> Step:
        return machine.set_receipt(stored.record, self.claim, text)

    def check_not_ended(self) -> None:
        if self.is_inherited or self.has_ended:
            raise self._sealed()

    def lower(self, facts: CleanupFacts) -> None:
        """Lower the cleanup facts here and around here. A lease must hear of it at once."""
        for each in self.chain():
            if each.plan.lease_seconds and facts != ALL_FACTS and facts not in each._lowered:
                each._untold.add(facts)
            each._lowered.add(facts)
        if any(each._untold for each in self.chain()):
            self.nest.turns.start(self._store_facts, self.blocking or not self.is_sealed)

    def _store_facts(self, outbox: Outbox) -> None:
        for each in self.chain():
            try:
                each._tell_facts(outbox)
            except JournalError:
                if not self.is_sealed:  # once it is, the end follows, and carries the facts
                    raise

    def _tell_facts(self, outbox: Outbox) -> None:
        if self.may_hold and self.was_claimed:
            for facts in self._untold.copy():
                self._take(partial(self._lower_facts, facts), outbox)
                self._untold.discard(facts)

    def _lower_facts(self, facts: CleanupFacts, stored: Stored) -> Step:
        return machine.lower_facts(stored.record, self.claim, facts)

    # The end.

    async def end(self, raised: bool, kind: InterruptionKind, causes: tuple[Cause, ...]) -> None:
        """Record the end. If an exception cuts this short, it can be called again."""
        self.is_sealed = self.has_ended = True
        if not self.may_hold:
            return
        if self._inners:
            self.lower(UNRECLAIMED)
        if not self.blocking:
            self.recorder.follow(self.claim.token)
        await self.nest.turns.take(partial(self._store_end, raised, kind, causes), self.blocking)

    def _store_end(
        self, raised: bool, kind: InterruptionKind, causes: tuple[Cause, ...], outbox: Outbox
    ) -> None:
        if self.may_hold and (not self._unsure or self._still_holds()):
            ending = Ending(
                raised=raised,
                mark_stands=bool(self._marks),
                cleanup=reduce(intersect, self._lowered.copy(), ALL_FACTS),
                kind=self.kind or kind,
                causes=causes,
                doubted=self._doubted,
                voidable=self._voidable,
                returned=self.returned,
                result=self.result,
                category=self.category,
            )
            self._unsure = True
            event = self._take(lambda seen: machine.end(seen.record, self.claim, ending), outbox)
            self.has_completed = event is not None and event.name == "completed"
        self.may_hold = False

    def _still_holds(self) -> bool:
        """Ask the journal what became of a claim or an end that an exception cut short."""
        stored = self.recorder.read(self.claim.operation)
        if machine.holds(stored.record, self.claim):
            self._adopt(stored)
            return True
        return False

    @property
    def lost_its_result(self) -> bool:
        """A function under `once` returned, but it had been fenced and no mark stands."""
        return self.returned and not (self.has_completed or self._marks)

    @property
    def left_quarantine(self) -> bool:
        """Whether this attempt's end found its operation quarantined, or made it so."""
        record = self._last_seen.record
        is_ours = record.claim is not None and record.claim.token == self.claim.token
        return is_ours and record.state is OperationState.QUARANTINED

    def leave(self) -> None:
        """Always last, also if the end was never recorded."""
        if self.is_inherited:
            return
        self.is_sealed = self.has_ended = True
        self.first_cause = None  # an exception would keep its frames
        for outer in self.nest.outers:
            if self.may_hold:
                outer._lowered.add(NO_FACTS)
            outer._inners.discard(self)

    def is_abandoned(self) -> bool:
        """Whether an exception kept the gate's exit from running."""
        # `async with` lets go of its exit before it awaits it, so only the seal shows that it runs.
        return self._is_statement_over() and (self.blocking or not self.is_sealed)

    def abandon(self) -> None:
        """Nothing is known of the block's end."""
        self._doubted = True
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
        with suppress(JournalError):  # what is in memory still reaches the attempt's end
            self._take(step, outbox)

    def _sealed(self) -> AttemptSealedError:
        why = "has ended, so no effect may begin in its context"
        if self.is_inherited:
            why = "belongs to the process that this one forked from"
        return AttemptSealedError(f"{self!r} {why}", self.claim.operation)
