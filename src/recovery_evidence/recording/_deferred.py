"""A journal that can be named at import, and opened once the settings are there."""

import inspect
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Generic, TypeVar, final

from typing_extensions import override

from .._util.bounds import MAX_OPENING_WAIT_SECONDS
from .._util.checks import wrong_type
from .._util.locking import locked_within
from . import _process, _threads
from ._attempt.exceptions import asks_to_stop
from ._context import call_outside_attempts
from ._errors import JournalError
from ._journal import DurableJournal, Journal
from ._storage.recorder import Recorder

_J = TypeVar("_J", bound=Journal)


@final
class DeferredJournal(Journal):
    """A journal that passes everything on to another, which it opens at the first use.

    With it, `once` functions, retry predicates and the engines' adapters can be made at import,
    before the settings are known. Making those is no use of the journal, and nor is `operation`.
    An attempt, and a whole `once` call, stay in the journal in which they began.

    Args:
        open: A function without arguments that gives the real journal. Its first success is kept,
            for every thread and also after `close`. If it fails, the use raises `JournalError`
            with that failure as its cause, nothing runs, and the next use calls it again. Async
            code calls it in a thread.

    Raises:
        TypeError: `open` is not a plain function.

    Example:
        >>> from recovery_evidence.recording import DeferredJournal, MemoryJournal, open_journal
        >>> settings = {}
        >>> journal = DeferredJournal(lambda: open_journal(settings["journal_url"]))
        >>> @journal.once(lambda order: f"charge-{order}")
        ... def charge(order: int) -> str:
        ...     return f"receipt-{order}"
        >>> with journal.override(MemoryJournal()):
        ...     charge(17)
        'receipt-17'
    """

    _source: "_DeferredSource"

    def __init__(self, open: Callable[[], Journal]) -> None:
        if not callable(open) or inspect.iscoroutinefunction(open):
            wrong_type("open", open, "a plain function that gives a journal")
        self._source = _DeferredSource(open)

    @override
    def __repr__(self) -> str:
        return f"<DeferredJournal for {self._source.known() or 'a journal that is not open yet'}>"

    def override(self, other: _J) -> AbstractContextManager[_J]:
        """Use another journal for the length of a `with` block, in every thread. For tests.

        Args:
            other: The journal to use. The block's end does not close it.

        Returns:
            A context manager that gives `other`. Such blocks can be nested.

        Raises:
            TypeError: `other` is not a journal.
            ValueError: `other` leads back to this journal.
        """
        if not isinstance(other, Journal):
            wrong_type("other", other, "a journal")
        if self._source.is_reached_from(other):
            raise ValueError("other: expected another journal, but it leads back to this one")
        return _Override(self._source.overrides, other)

    def close(self) -> None:
        """Close the journal that is in use, if there is one yet. A later use opens it again."""
        if (journal := self._source.known()) is not None:
            journal.close()

    def restored(self) -> None:
        """Pass on that the journal came back from a backup, as for `SqliteJournal.restored`.

        Raises:
            TypeError: The real journal is in memory.
            JournalError: It could not be opened or written.
        """
        self._durable().restored()

    def release(self) -> None:
        """Accept unknown names again after `restored`, as for `SqliteJournal.release`.

        Raises:
            TypeError: The real journal is in memory.
            JournalError: It could not be opened or written.
        """
        self._durable().release()

    def _durable(self) -> "DurableJournal | DeferredJournal":
        journal = self._source.journal()
        if not isinstance(journal, (DurableJournal, DeferredJournal)):
            wrong_type("journal", journal, "one that can have a backup")
        return journal


class _DeferredSource:
    """Gives the recorder of the journal that is in use at the moment."""

    def __init__(self, open: Callable[[], Journal]) -> None:
        self.overrides: list[_Override[Any]] = []
        self._open = open
        self._opened: Journal | None = None
        self._threads = _threads.Threads(1)
        self._make_lock()

    def __reduce__(self) -> tuple[object, ...]:
        return _DeferredSource, (self._open,)

    def _make_lock(self) -> None:
        self._lock, self._is_opening, self._pid = threading.RLock(), False, _process.pid

    def current(self) -> Recorder:
        return self.journal()._source.current()

    async def acurrent(self) -> Recorder:
        journal = self.known() or await _threads.call(self._threads, False, self.journal)
        return await journal._source.acurrent()

    def known(self) -> Journal | None:
        latest = self.overrides[-1:]  # one read, as another thread may end that block meanwhile
        return latest[0].journal if latest else self._opened

    def is_reached_from(self, journal: Journal | None) -> bool:
        while isinstance(journal, DeferredJournal):
            if journal._source is self:
                return True
            journal = journal._source.known()
        return False

    def journal(self) -> Journal:
        if (journal := self.known()) is not None:
            return journal
        if self._pid != _process.pid:  # the lock's holder at the fork is not in this process
            self._make_lock()
        too_long = partial(_not_opened, "another thread has been opening it for too long")
        return locked_within(self._lock, MAX_OPENING_WAIT_SECONDS, too_long, self._open_once)

    def _open_once(self) -> Journal:
        if self._opened is None:
            if self._is_opening:
                raise _not_opened("`open` uses the journal that it is meant to open")
            try:
                self._is_opening = True
                self._opened = self._call_open()
            finally:
                self._is_opening = False
                self._threads.close()
        return self._opened

    def _call_open(self) -> Journal:
        try:
            journal: object = call_outside_attempts(self._open)
        except Exception as failure:
            if isinstance(failure, JournalError) or asks_to_stop(failure):
                raise
            # Its text stays in the cause, since it may hold a URL with a password.
            raise _not_opened(f"`open` raised {type(failure).__name__}") from failure
        if not isinstance(journal, Journal):
            raise _not_opened(f"`open` gave a {type(journal).__name__}, and not a journal")
        if self.is_reached_from(journal):
            raise _not_opened("`open` gave the deferred journal itself")
        return journal


class _Override(Generic[_J]):
    def __init__(self, overrides: "list[_Override[Any]]", journal: _J) -> None:
        self._overrides = overrides
        self.journal = journal

    def __enter__(self) -> _J:
        self._overrides.append(self)
        return self.journal

    def __exit__(self, *_: object) -> None:
        self._overrides.remove(self)


def _not_opened(why: str) -> JournalError:
    return JournalError(f"the deferred journal could not be opened: {why}")
