"""The one caller of a store: it applies steps, logs them, and tells `on_change`."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Protocol, cast

from ... import Cause, explain
from ..._util.bounds import MAX_FOLLOWED_ATTEMPTS
from .. import _context
from .._core import machine
from .._core.model import Event, OperationState, Record, Step, Stored, StoredEvent
from .._core.syncing import must_sync
from .._errors import AttemptRefusedError, StateConflictError
from .._snapshot import Snapshot, snapshot_of
from .._threads import Threads, on_event_loop
from .protocol import OPEN_MODES, DurableStore, Entry, Mode, Standing, Store

logger = logging.getLogger("recovery_evidence")

Describe = Callable[[BaseException], str | None]
OnChange = Callable[[str, Snapshot], object]
Outbox = list[Callable[[], None]]  # announcements that wait until a lock is free
Change = tuple[Stored, Event | None]  # the record after a step; no event means no change

# A retry predicate is no coroutine, so on an event loop it must not read a durable journal. It
# answers from here: for the token of each attempt that ended under `async with`, its store's
# location and `state_after` as this process last saw it.
_followed: OrderedDict[int, tuple[str, OperationState | None]] = OrderedDict()


class Source(Protocol):
    """Where a journal's recorder comes from. A deferred journal has none until its first use."""

    def current(self) -> "Recorder": ...

    async def acurrent(self) -> "Recorder":
        """The same, without making the event loop wait."""


class Recorder:
    def __init__(self, store: Store, describe: Describe | None, on_change: OnChange | None) -> None:
        self.describe = describe
        self.location = store.location
        self.threads = Threads(store.threads) if store.threads else None
        self._store = store
        self._on_change = on_change

    def __reduce__(self) -> tuple[object, ...]:
        return Recorder, (self._store, self.describe, self._on_change)

    def current(self) -> "Recorder":
        """A recorder is its own `Source`."""
        return self

    async def acurrent(self) -> "Recorder":
        return self

    def take(
        self,
        name: str,
        step: Callable[[Stored], Step],
        guess: Stored | None = None,
        outbox: Outbox | None = None,
        *,
        confirm: bool = False,
    ) -> Change:
        """Apply a pure step to the current record, atomically.

        A right `guess` at that record saves a read. A caller that holds a lock passes an `outbox`,
        and empties it afterwards. A step may change nothing because an earlier write did its work.
        With `confirm`, the store then vouches that this write is still current, and durable.
        """
        if (before_step := _context.before_step.get()) is not None:
            before_step(self, name)
        for hook in tuple(_context.step_hooks):
            hook(self, name)
        store = self._store
        while True:  # each repeat means that a guess was wrong, or another writer made progress
            guessed, before, guess = guess is not None, guess or store.read(name), None
            try:
                record, event = step(before)
            except (AttemptRefusedError, StateConflictError):
                if guessed:
                    continue
                raise
            if event is None:
                if store.confirm(name, before) if confirm else not guessed:
                    return before, None
                continue
            synced = must_sync(before.record, event)
            if after := store.swap(name, before, record, event, synced):
                self._note(name, before.record, after, event, outbox)
                return after, event

    def _note(
        self, name: str, before: Record, after: Stored, event: Event, outbox: Outbox | None
    ) -> None:
        if before.claim is not None and (token := before.claim.token) in _followed:
            _followed[token] = self.location, _state_after(after.record, token)
        if self._on_change or event.late or after.record.state is OperationState.QUARANTINED:
            announce = partial(self._announce, name, before, after, event)
            if outbox is None:
                announce()
            else:
                outbox.append(announce)

    def _announce(self, name: str, before: Record, after: Stored, event: Event) -> None:
        _log(name, before, after.record, event)
        if self._on_change is not None:
            snapshot = snapshot_of(name, after)
            try:
                _context.call_outside_attempts(self._on_change, event.name, snapshot)
            except Exception as failure:
                # A traceback would print its text, and that of the application's error, which is
                # its context on the step that stores a failure. Either can hold a secret.
                cause = Cause.from_exception(failure)
                message = "on_change failed for operation %r (%s): %s at %s"
                logger.error(message, name, event.name, cause.name, cause.stack[-1])

    def follow(self, token: int) -> None:
        """From now on, remember what this process stores about an attempt that is ending."""
        _followed[token] = self.location, OperationState.RUNNING
        if len(_followed) > MAX_FOLLOWED_ATTEMPTS:
            _followed.popitem(last=False)

    def state_after(self, name: str, token: int) -> OperationState | None:
        """The operation's state, or None if the attempt with this token is not its latest."""
        if self.threads and (known := _followed.get(token)) and on_event_loop():
            return known[1] if known[0] == self.location else None
        return _state_after(self.read(name).record, token)

    def read(self, name: str) -> Stored:
        return self._store.read(name)

    def events(self, name: str) -> list[StoredEvent]:
        return self._store.events(name)

    def scan(self, state: OperationState | None, prefix: str) -> Iterator[tuple[str, str | None]]:
        """Each name with this prefix, and its intent."""
        return takewhile(lambda each: each[0].startswith(prefix), self._store.scan(state, prefix))

    def counts(self) -> dict[OperationState, int]:
        return dict.fromkeys(OperationState, 0) | self._store.counts()

    def prune(self, age_seconds: float, forget: bool) -> int:
        return self._store.prune(age_seconds, forget)

    def restore(self) -> None:
        """One step for each operation keeps memory flat. The journal is shut until the last."""
        store = cast(DurableStore, self._store)
        store.change_mode(Mode.RESTORING, (*OPEN_MODES, Mode.RESTORING))
        # Quarantines come first, or those that this makes would be visited twice.
        for state in (OperationState.QUARANTINED, OperationState.RUNNING, OperationState.READY):
            for name, _ in store.scan(state):
                self.take(name, lambda stored: machine.restore(stored.record))
        store.change_mode(Mode.RESTORED, (*OPEN_MODES, Mode.RESTORING))

    def release(self) -> None:
        cast(DurableStore, self._store).change_mode(Mode.LIVE, OPEN_MODES)

    def standing(self) -> Standing:
        return cast(DurableStore, self._store).standing()

    def pages(
        self, state: OperationState | None, start: str, *, histories: bool = False
    ) -> Iterator[list[Entry]]:
        while page := cast(DurableStore, self._store).page(state, start, histories):
            yield page
            start = page[-1].name + "\0"  # the least name that is greater

    def swap_standing(self, before: Standing, mode: Mode, copy_id: str | None) -> bool:
        return cast(DurableStore, self._store).swap_standing(before, mode, copy_id)

    def fill(self, copy_id: str | None, entries: list[Entry]) -> bool:
        return cast(DurableStore, self._store).fill(copy_id, entries)

    def close(self) -> None:
        if self.threads:
            self.threads.close()
        self._store.close()


def _state_after(record: Record, token: int) -> OperationState | None:
    return record.state if record.claim is not None and record.claim.token == token else None


def _log(name: str, before: Record, after: Record, event: Event) -> None:
    # Names go through %r and causes stay out: both can hold anything.
    if after.state is OperationState.QUARANTINED and before.state is not after.state:
        assert after.evidence is not None
        assert after.claim is not None
        reasons = ", ".join(reason.value for reason in explain(after.evidence))
        message = "operation %r is quarantined at attempt %d (%s): %s"
        logger.warning(message, name, after.claim.number, event.name, reasons)
    elif event.late:
        message = "operation %r stays %s after a fenced owner's result (%s)"
        logger.warning(message, name, after.state.value, event.name)
