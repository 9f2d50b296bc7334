"""One attempt's account of what it sends: which hops may go, and whether its work is done.

The journal stops a second attempt, but an SDK or a loop can send again inside the first. So a write
is refused in three cases:

1. Another write is in doubt.
2. The same write has succeeded, and a loop has started over: a later failure is unmended, or a
   request from before that success has failed and been sent again.
3. The same write is still unanswered, or was answered with a redirect that may follow a commit.

An attempt shares this with the attempts around it and inside it, but not with one beside it.
Nothing of a ledger is stored, except the causes that it gives to the evidence.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar, TypeVarTuple
from weakref import WeakSet

from ... import Cause
from ..._util.locking import locked
from .._attempt.attempt import Attempt
from .._attempt.owner import Owner
from .._core import machine
from .._core.model import UNRECLAIMED, OperationState, Record
from .._errors import JournalError, NotDoneError
from .book import Book
from .hop import Hop, Sender
from .rules import Rules

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")

_HELD = (OperationState.RUNNING, OperationState.QUARANTINED)
_STRAY_WRITE = Cause(
    name="StrayWrite",
    message="this process sent a write outside any attempt, which may have been this one's work",
)


class _StrayWrites:
    """An attempt's work can reach an older thread or a greenlet, which we cannot trace to it."""

    count = 0


def note_stray_write() -> None:
    _StrayWrites.count += 1


class Ledger:
    def __init__(self, owner: Owner, outer: "Ledger | None") -> None:
        self.owner = owner
        self.book = Book()
        self.rules: Rules | None = None  # from `http_rules`
        self.is_promised_every_effect = False  # by `watched_clients`, or a client's own watcher
        self.is_completing = False  # the block is over, and its end was found in order
        around = [] if outer is None else [outer, *outer._outers]
        self._outers: list[Ledger] = [each for each in around if not each.owner.has_completed]
        self._inners: set[Ledger] = set()  # those whose writes still count for this one
        self._lock: threading.RLock = self._outers[0]._lock if self._outers else threading.RLock()
        self._threads: WeakSet[threading.Thread] | None = None  # most attempts start none
        self._has_hops = self._has_tried_write = False  # here, or in an attempt inside this one
        self._strays_at_entry: int | None = None
        self._has_met_stray_write = False

    @property
    def chain(self) -> "list[Ledger]":
        """This ledger and those around it, innermost first. Completed attempts are skipped."""
        return [each for each in (self, *self._outers) if not each.owner.has_completed]

    def note_block_began(self) -> None:
        self._strays_at_entry = _StrayWrites.count

    @locked
    def note(self, entry: Callable[[Book, *_Ts], _T], *arguments: *_Ts) -> _T:
        """Make an entry in the book."""
        self._note_hop()
        return entry(self.book, *arguments)

    def _note_hop(self) -> None:
        self._has_hops = True
        for outer in self._outers:
            if not outer.owner.has_ended:
                outer._has_hops = True
                outer._inners.add(self)

    @locked
    def note_thread(self, thread: threading.Thread) -> None:
        for each in self.chain:
            each._threads = each._threads or WeakSet()
            each._threads.add(thread)

    # Whether a hop may go.

    def admit(self, hop: Hop) -> list[Hop]:
        """Let the hop in, or give the earlier hops that stand in its way."""
        obstacles = self._admit(hop)
        return self._admit(hop) if obstacles and self._drop_settled_inners() else obstacles

    @locked
    def _admit(self, hop: Hop) -> list[Hop]:
        self._note_hop()
        chain = self.chain
        for each in chain:
            each._has_tried_write |= hop.is_write and hop.thread is None
        books = [each.book for each in (*chain, *self._inners)]
        obstacles = [earlier for book in books for earlier in book.find_obstacles(hop)]
        successes = [found for book in books if (found := book.find_success(hop))]
        has_restarted = hop.sender is Sender.CODE and any(
            book.has_failed_since(success, hop) for success in successes for book in books
        )
        if obstacles or has_restarted:
            return obstacles + successes
        self.book.note_begun(hop)
        return []

    def _drop_settled_inners(self) -> bool:
        """A lookup or a person may have settled an inner quarantine. Only its journal knows."""
        settled = [each for each in self._inners.copy() if each._is_settled()]
        self._inners.difference_update(settled)
        return bool(settled)

    def _is_settled(self) -> bool:
        owner = self.owner
        if owner.has_ended:
            with suppress(JournalError):
                return not self._is_held(owner.recorder.read(owner.plan.name).record)
        return False

    def _is_held(self, record: Record) -> bool:
        return record.state in _HELD and machine.is_latest(record, self.owner.claim)

    # The attempt's end. Its block is over, so no hop can be marked any more.

    def close(self, *, has_failed: bool) -> NotDoneError | None:
        """Tell the owner what counts against a retry. Gives the error for a return too early."""
        owner, undone = self.owner, None
        if not has_failed:
            self._take_over_marks_of_ended_threads()
            if owner.would_complete:
                undone = self._check_return()
                if undone is not None and self._drop_settled_inners():
                    undone = self._check_return()
                if undone is None:
                    return None
        if self._is_still_at_work():
            owner.lower(UNRECLAIMED)
        has_strays = self._strays_at_entry not in (None, _StrayWrites.count)
        if has_strays and not self._has_tried_write and not owner.has_standing_mark:
            self._has_met_stray_write = True
            owner.note_unmarked_effect()
        return None if undone is None else _not_done(owner.plan.name, undone)

    def _take_over_marks_of_ended_threads(self) -> None:
        """A thread that has ended was no library's lasting worker, so its work was our own."""
        if self.is_promised_every_effect:
            for mark in self.owner.findings.weak_marks.copy():
                if isinstance(mark, Hop) and mark.thread and not mark.is_in_live_thread:
                    self.owner.strengthen(mark)

    @locked
    def _check_return(self) -> Hop | None:
        is_checked = self._has_hops and not self.owner.findings.has_receipt
        undone = self._find_undone() if is_checked else None
        self.is_completing = undone is None
        return undone

    def _find_undone(self) -> Hop | None:
        return next(filter(None, (book.find_undone() for book in self._own_books())), None)

    def _own_books(self) -> list[Book]:
        return [each.book for each in (self, *self._inners)]

    @locked
    def _is_still_at_work(self) -> bool:
        is_sending = any(hop.has_left for hops in self.book.unanswered.values() for hop in hops)
        # A thread has no `ident` between our note of it and its start.
        return is_sending or any(
            each.ident is None or each.is_alive() for each in self._threads or ()
        )

    @locked
    def causes(self) -> tuple[Cause, ...]:
        """The requests that an operator needs to know: the write that matters, and the last one."""
        found = [Cause(name="Request", message=str(hop)) for hop in dict.fromkeys(self._notable())]
        return (*found, _STRAY_WRITE) if self._has_met_stray_write else tuple(found)

    def _notable(self) -> Iterator[Hop]:
        book = self.book
        yield from filter(None, (self._find_undone(), book.last_write, book.last))

    def leave(self) -> None:
        self.is_completing &= self.owner.has_completed
        if self._has_hops:
            self._forget_hops()

    @locked
    def _forget_hops(self) -> None:
        """An attempt around this one has to reckon with them for as long as this one is held."""
        self._inners.clear()
        if not (self._outers and self._is_held(self.owner.last_record)):
            self.book = Book()
            for outer in self._outers:
                outer._inners.discard(self)


def ledger_of(attempt: Attempt) -> Ledger:
    ledger: Ledger = attempt._ledger
    return ledger


def _not_done(operation: str, write: Hop) -> NotDoneError:
    return NotDoneError(
        f"operation {operation!r} returned, but one of its writes is not known to be done "
        f"({write}). Let that write's error out, or call `set_receipt` if the work was done in "
        "another way. If the request changes nothing that matters, say so with `harmless`",
        operation,
    )
