"""The store of a `MemoryJournal`: records in two dicts.

Running, quarantined and withdrawn operations are kept for good. Ready and completed ones are kept
apart, so that the oldest can be dropped when there are more than `keep`.
"""

import itertools
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NoReturn

from attrs import evolve

from ..._util.bounds import MAX_BATCH_ROWS
from ..._util.locking import locked
from .. import _process
from .._core.machine import NEW
from .._core.model import Event, OperationState, Record, Stored, StoredEvent
from .._errors import JournalError
from .protocol import REENTERED, new_step_id, stamp

_FORGETTABLE = (OperationState.COMPLETED, OperationState.READY)
_UNKNOWN = Stored(NEW)


_Entry = tuple[Stored, list[StoredEvent]]


class MemoryStore:
    threads = 0

    def __init__(self, keep: int | None) -> None:
        self.location = f"memory {new_step_id():x}"
        self._keep = keep
        # A signal handler or a finalizer can run in the middle of a swap, and try one itself.
        self._lock = threading.RLock()
        self._swapping: str | None = None
        self._step_ids = itertools.count(new_step_id())
        self._kept: dict[str, _Entry] = {}
        self._forgettable: OrderedDict[str, _Entry] = OrderedDict()  # oldest first
        _process.pause_around_forks(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a MemoryJournal cannot be pickled: the copy would not gate the original")

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self) -> None:
        self._lock.release()

    def close(self) -> None:
        """Nothing is held open, and the records stay."""

    def _find(self, name: str) -> _Entry:
        return self._kept.get(name) or self._forgettable.get(name) or (_UNKNOWN, [])

    @locked
    def read(self, name: str) -> Stored:
        stored, _ = self._find(name)
        return stored._replace(read_at=time.time())

    def confirm(self, name: str, stored: Stored) -> bool:
        return self.read(name).step_id == stored.step_id

    @locked
    def events(self, name: str) -> list[StoredEvent]:
        _, events = self._find(name)
        return events.copy()

    @locked
    def swap(
        self, name: str, before: Stored, record: Record, event: Event, synced: bool
    ) -> Stored | None:
        if name == self._swapping:
            raise JournalError(REENTERED)
        outer_swap = self._swapping
        try:
            self._swapping = name
            current, events = self._find(name)
            if current.step_id != before.step_id:
                return None
            now = time.time()
            after = stamp(before, record, event, next(self._step_ids), now)
            claim = event.late or record.claim
            del events[before.steps :]  # an interrupted swap may have left its event here
            events.append(StoredEvent(event, claim, now, _process.host, _process.pid))
            self._put(name, after, events)
            return after
        finally:
            self._swapping = outer_swap

    def _put(self, name: str, stored: Stored, events: list[StoredEvent]) -> None:
        # Each move adds before it removes, so an exception in between cannot lose the name.
        if stored.record.state in _FORGETTABLE:
            self._forgettable[name] = stored, events
            self._kept.pop(name, None)
            if self._keep is not None and len(self._forgettable) > self._keep:
                self._forgettable.popitem(last=False)
        else:
            self._kept[name] = stored, events
            self._forgettable.pop(name, None)

    @locked
    def _entries(self, with_forgettable: bool) -> dict[str, _Entry]:
        return {**self._forgettable, **self._kept} if with_forgettable else self._kept.copy()

    def scan(
        self, state: OperationState | None, start: str = ""
    ) -> Iterator[tuple[str, str | None]]:
        entries = self._entries(state is None or state in _FORGETTABLE)
        for name in sorted(name for name in entries if name >= start):
            record = entries[name][0].record
            if state is None or record.state is state:
                yield name, record.claim.intent if record.claim else None

    def counts(self) -> dict[OperationState, int]:
        return Counter(stored.record.state for stored, _ in self._entries(True).values())

    def prune(self, age_seconds: float, forget: bool) -> int:
        before, names = time.time() - age_seconds, list(self._entries(True))
        return sum(
            self._prune(names[start : start + MAX_BATCH_ROWS], before, forget)
            for start in range(0, len(names), MAX_BATCH_ROWS)
        )

    @locked
    def _prune(self, names: list[str], before: float, forget: bool) -> int:
        count = 0
        for name in names:
            stored = self.read(name)
            if stored.record.state is not OperationState.COMPLETED:
                continue
            if (stored.changed_at or 0) >= before or not (forget or stored.steps):
                continue
            count += 1
            if forget:
                self._forgettable.pop(name, None)
            else:
                record = evolve(stored.record, receipt=None, evidence=None)
                emptied = stored._replace(record=record, steps=0, step_id=next(self._step_ids))
                self._put(name, emptied, [])
        return count
