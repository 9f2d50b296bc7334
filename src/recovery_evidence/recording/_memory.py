"""Records in a dict."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from time import time

from .._locking import locked
from . import _process
from ._errors import JournalError
from ._machine import NEW
from ._model import COMPLETED, READY, OperationState, Record, Step
from ._store import REENTERED, A, Change, Stamped


class _Entry:
    __slots__ = ("events", "record")

    record: Record
    events: list[Stamped]


class MemoryStore:
    def __init__(self, keep: int) -> None:
        self._keep = keep
        # A signal handler or a finalizer can run in the middle of a step, and take one itself.
        self._lock = threading.RLock()
        self._stepping: str | None = None
        self._held: dict[str, _Entry] = {}
        self._forgettable: OrderedDict[str, _Entry] = OrderedDict()  # oldest first
        _process.pause_around_forks(self)

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self) -> None:
        self._lock.release()

    def load(self, name: str) -> Record:
        entry = self._find(name)
        return NEW if entry is None else entry.record

    def events(self, name: str) -> list[Stamped]:
        entry = self._find(name)
        return [] if entry is None else entry.events.copy()

    @locked
    def _find(self, name: str) -> _Entry | None:
        return self._held.get(name) or self._forgettable.get(name)

    def apply(self, name: str, step: Callable[[Record, A], Step], argument: A) -> Change:
        try:  # `locked`, less its call
            self._lock.acquire()
            if name == self._stepping:
                raise JournalError(REENTERED)
            interrupted = self._stepping
            try:
                self._stepping = name
                held = self._held.get(name)
                entry = held or self._forgettable.get(name)
                before = NEW if entry is None else entry.record
                after, event = step(before, argument)
                if event is None:
                    return before, after, None
                stamped = (event, event.late or after.claim, time(), _process.host, _process.pid)
                if entry is None:
                    entry = _Entry()
                    entry.events = [stamped]
                else:
                    entry.events.append(stamped)
                entry.record = after
                # Each move adds before it removes, so Ctrl-C in between cannot lose the name.
                if after.state is COMPLETED or after.state is READY:
                    self._forgettable[name] = entry
                    if held:
                        del self._held[name]
                    if len(self._forgettable) > self._keep:
                        self._forgettable.popitem(False)
                elif not held:
                    self._held[name] = entry
                    if before is not NEW:
                        self._forgettable.pop(name, None)
                return before, after, event
            finally:
                self._stepping = interrupted
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass  # interrupted while it waited

    @locked
    def _snapshot(self, with_forgettable: bool) -> dict[str, _Entry]:
        return {**self._held, **self._forgettable} if with_forgettable else self._held.copy()

    def scan(self, state: OperationState | None) -> Iterator[tuple[str, str | None]]:
        entries = self._snapshot(state in (None, COMPLETED, READY))
        for name in sorted(entries):
            record = entries[name].record
            if state is None or record.state is state:
                yield name, record.claim.intent if record.claim else None
