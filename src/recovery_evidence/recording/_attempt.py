"""A running attempt: its marks and facts, and how they reach the attempts around it."""

from _thread import RLock  # what threading.RLock() gives, less a call on the hot path
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import NoReturn, final

from .. import AttemptId, Cause, CleanupFacts, InterruptionKind
from .._bounds import MAX_NESTING, MAX_TEXT_CHARS
from .._checks import check_text, check_type
from .._locking import locked
from . import _machine, _process
from ._errors import AttemptRefusedError, AttemptSealedError, JournalError
from ._facts import ALL_FACTS, NO_FACTS, UNFINALIZED, UNRECLAIMED, both
from ._model import Claim, Record, Step
from ._store import Store, log_change, take_step

# An attempt's phases, in order. The last two are both ends; only one is a success.
_ENTERING, _OPEN, _EXITING, _ENDED, _COMPLETED = range(5)

_current: "ContextVar[Attempt | None]" = ContextVar("recovery_evidence.attempt", default=None)


def current_attempt() -> "Attempt | None":
    """This context's innermost attempt, or None if there is none or that one has ended."""
    attempt = _innermost()
    return attempt if attempt is not None and attempt._phase < _ENDED else None


def _innermost() -> "Attempt | None":
    """An ended attempt stays in the contexts copied from its own, and seals their leftover work.

    It stays in its own context only by accident, as when a generator is closed from another task.
    A token works in that context alone, so it tells the two apart.
    """
    while (attempt := _current.get()) is not None and attempt._phase >= _ENDED:
        try:
            _current.reset(attempt._token)
        except (ValueError, RuntimeError):
            break
    return attempt


def manual(attempt: "Attempt") -> AbstractContextManager[None]:
    """A watcher that is your promise: you mark every effect, and release what you acquire."""
    attempt.promise_marks()
    return nullcontext()


@final
class Mark:
    """Stands for one effect that may have begun. `Attempt.begin_effect` makes them."""

    __slots__ = ("_outers", "_own")

    def __init__(self, own: "Attempt", outers: "tuple[Attempt, ...]") -> None:
        self._own: Attempt | None = own  # None once refuted
        self._outers = outers

    def refute(self) -> None:
        """Say that the outside system confirmed it did nothing. Void once the attempt ends."""
        own = self._own
        if own is not None and own._pid == _process.pid:
            own._refute(self)


@final
class Attempt:
    """One run of an operation's block. `Operation.attempt` makes them."""

    __slots__ = (
        "_claim",
        "_doubted",
        "_facts",
        "_first_cause",
        "_inners",
        "_kind",
        "_lock",
        "_marks",
        "_outers",
        "_phase",
        "_pid",
        "_promised",
        "_refuses_repeats",
        "_store",
        "_token",
        "_was_marked",
        "_watchers",
    )

    def __init__(self, store: Store, name: str, scope: str | None, intent: str | None) -> None:
        self._pid = _process.pid
        outer = _current.get() and _innermost()
        self._outers: tuple[Attempt, ...] = ()
        self._lock = RLock()
        if outer is not None:
            self._nest_in(outer)
        self._store = store
        self._phase = _ENTERING
        self._promised = False
        self._watchers: tuple[object, ...] = ()
        self._was_marked = False
        self._refuses_repeats = False
        self._first_cause: Cause | BaseException | None = None
        self._marks = 0  # those that stand
        self._doubted = False  # an effect may have begun, though no mark was granted
        self._inners = 0  # open attempts inside this one
        self._facts = ALL_FACTS
        self._kind: InterruptionKind | None = None
        first = Claim(name, 1, scope, intent, next(_process.tokens))
        claim = store.apply(name, _machine.start, first)[1].claim
        assert claim is not None
        self._claim: Claim = claim
        if outer is not None:
            self._count_as_inner(+1)
        self._token = _current.set(self)

    def _nest_in(self, outer: "Attempt") -> None:
        self._outers = outer._chain()
        if len(self._outers) >= MAX_NESTING:
            raise AttemptRefusedError(f"attempts nest at most {MAX_NESTING} deep")
        if self._outers and outer._pid == self._pid:
            self._lock = outer._lock  # so that a mark lands on all of them or on none

    @locked
    def _count_as_inner(self, change: int) -> None:
        for outer in self._outers:
            outer._inners += change

    def __repr__(self) -> str:
        return f"<Attempt {self._claim.number} of {self._claim.operation!r}>"

    @property
    def id(self) -> AttemptId:
        return self._claim.attempt_id()

    def promise_marks(self) -> None:
        """For a watcher, on entry: promise that its effects will be marked before they begin."""
        if self._phase != _ENTERING:
            raise RuntimeError("only a watcher can promise marks, and only on entry")
        self._promised = True

    def begin_effect(self) -> Mark:
        """Record that an effect is about to begin. If this raises, do not begin it."""
        if self._pid != _process.pid:
            self._refuse()
        return self._mark()

    def set_receipt(self, text: str) -> None:
        """Durably record that the effect happened. The text is stored as given: no secrets."""
        try:
            check_text("receipt", text, MAX_TEXT_CHARS)
        except (TypeError, ValueError):
            self._record_effect(None)  # the text is bad, but the effect happened all the same
            raise
        self._record_effect(text)

    def report(
        self, *, kind: InterruptionKind | None = None, cleanup: CleanupFacts | None = None
    ) -> None:
        """Name the interruption's kind, or lower the cleanup facts. Nothing raises them again."""
        if self._pid != _process.pid:
            self._refuse()
        self._report(kind, cleanup)

    @locked
    def _report(self, kind: InterruptionKind | None, cleanup: CleanupFacts | None) -> None:
        if self._phase >= _ENDED:
            self._refuse()
        if cleanup is not None:
            self._lower(cleanup if type(cleanup) is CleanupFacts else UNFINALIZED)
            check_type("cleanup", cleanup, CleanupFacts)
        if kind is not None:
            check_type("kind", kind, InterruptionKind)
            self._kind = kind

    def _chain(self) -> "tuple[Attempt, ...]":
        """The attempts that a mark here counts for, outermost first.

        A completed one never runs again, so work that outlives it owes it nothing.
        """
        return tuple(each for each in (*self._outers, self) if each._phase != _COMPLETED)

    @locked
    def _mark(self) -> Mark:
        if self._phase > _OPEN:
            self._refuse()
        outers = self._outers and self._mark_outers()
        self._store.apply(self._claim.operation, _machine.mark, self._claim)
        for attempt in (*outers, self):
            attempt._marks += 1
            attempt._was_marked = True
        return Mark(self, outers)

    @locked
    def _refute(self, mark: Mark) -> None:
        if mark._own is self and self._phase < _ENDED:
            mark._own = None
            for attempt in (*mark._outers, self):
                attempt._marks -= 1

    def _mark_outers(self) -> "tuple[Attempt, ...]":
        outers = self._chain()[:-1]
        for outer in reversed(outers):
            if outer._phase > _OPEN or outer._pid != _process.pid:
                outer._refuse()
        for outer in outers:
            outer._store.apply(outer._claim.operation, _machine.mark, outer._claim)
        return outers

    def _refuse(self) -> NoReturn:
        if self._pid != _process.pid:
            raise AttemptSealedError(f"{self!r} belongs to the process that this one forked from")
        if self._phase == _EXITING:
            self._doubt()
        raise AttemptSealedError(f"{self!r} has ended, so no effect may begin in its context")

    @locked
    def _doubt(self) -> None:
        """Count a mark that was not granted. It forbids a retry, but proves no success."""
        for attempt in self._chain():
            attempt._doubted = True
            attempt._write_if_possible(_machine.count_mark)

    def _record_effect(self, receipt: str | None) -> None:
        if self._pid != _process.pid:
            self._lock = RLock()  # the parent's may have been held at the fork
        self._store_receipt(receipt)

    @locked
    def _store_receipt(self, receipt: str | None) -> None:
        claim = self._claim
        self._marks += 1
        self._was_marked = True
        for outer in self._outers:
            outer._marks += 1
            outer._was_marked = True
            if outer._pid != _process.pid:  # its owner sees a receipt, but not our count
                outer._write_if_possible(partial(_machine.set_receipt, text=None))
            elif outer._phase != _COMPLETED:
                outer._write_if_possible(_machine.count_mark)
        take_step(self._store, claim.operation, _machine.set_receipt, claim, receipt)
        if self._pid != _process.pid or self._phase > _OPEN:
            self._refuse()

    def _write_if_possible(self, step: Callable[[Record, Claim], Step]) -> None:
        with suppress(JournalError):  # the count in memory still reaches the attempt's end
            take_step(self._store, self._claim.operation, step, self._claim)

    @locked
    def _lower(self, facts: CleanupFacts) -> None:
        for attempt in self._chain():
            attempt._facts = both(attempt._facts, facts)

    # The gate calls the rest, in this order.

    def _open(self) -> None:
        if not self._promised:
            self.begin_effect()
        self._phase = _OPEN

    def _seal(self) -> bool:
        """False in a forked child, which must leave the parent's attempt alone."""
        if self._pid != _process.pid:
            return False
        self._phase = _EXITING  # a mark already under way holds the lock, which `_end` awaits
        return True

    @locked
    def _end(self, raised: bool, kind: InterruptionKind, causes: tuple[Cause, ...]) -> None:
        store, claim = self._store, self._claim
        if self._inners:
            self._lower(UNRECLAIMED)
        if self._marks and not raised:  # `end` would get here too, but this is the hot path
            before, after, event = store.apply(claim.operation, _machine.complete, claim)
            if event is not None and event.late:
                self._phase = _ENDED
                log_change(claim.operation, before, after, event)
            else:
                self._phase = _COMPLETED
        else:
            marked = self._marks > 0 or self._doubted
            ending = (raised or marked, marked, self._kind or kind, self._facts, causes)
            take_step(store, claim.operation, _machine.end, claim, *ending)
            self._phase = _ENDED

    def _leave(self) -> None:
        """Always last, also if the end was never recorded."""
        if self._pid == _process.pid:
            if self._phase < _ENDED:
                self._lower(NO_FACTS)
                self._phase = _ENDED
            if self._outers:
                self._count_as_inner(-1)
        if _current.get() is self:
            try:  # noqa: SIM105
                _current.reset(self._token)
            except ValueError:
                pass  # a copy of the context that we entered in
