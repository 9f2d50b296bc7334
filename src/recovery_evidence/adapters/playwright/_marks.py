"""The marks that the watcher makes for an attempt, under Playwright's two APIs."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from typing_extensions import override

from ... import CleanupFacts
from ...recording import Attempt, AttemptSealedError, JournalError
from . import _tasks

_UNRECORDED = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=False)


class Marks:
    def __init__(self, attempt: Attempt) -> None:
        self.is_marked = False
        self._attempt = attempt

    def mark(self) -> None:
        self._attempt.begin_effect()
        self.is_marked = True

    async def amark(self) -> None:
        await self._attempt.abegin_effect()
        self.is_marked = True

    def note_write(self) -> None:
        """For an effect that has already begun, and that a refused mark cannot stop."""
        if not self.is_marked:
            with self._too_late_to_refuse():
                self.mark()

    async def wait(self) -> None:
        """Returns once every write noted so far counts against a retry."""

    @contextmanager
    def _too_late_to_refuse(self) -> Iterator[None]:
        try:
            yield
        except (AttemptSealedError, JournalError):
            with suppress(AttemptSealedError):
                self._attempt.report(cleanup=_UNRECORDED)


class AsyncMarks(Marks):
    """An event handler runs on the caller's loop, so it leaves the journal to a task."""

    _marking: asyncio.Future[None] | None = None

    @override
    def note_write(self) -> None:
        if not self.is_marked and (self._marking is None or self._marking.done()):
            self._marking = _tasks.start(self._mark_write())

    @override
    async def wait(self) -> None:
        if self._marking is not None:
            await asyncio.shield(self._marking)

    async def _mark_write(self) -> None:
        with self._too_late_to_refuse():
            await self.amark()
