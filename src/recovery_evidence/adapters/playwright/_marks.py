"""The marks that the watcher itself makes for an attempt, under Playwright's two APIs."""

import asyncio
from contextlib import suppress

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
        """For a write that may have left already, so that refusing its mark cannot stop it."""
        if not self.is_marked:
            try:
                self.mark()
            except (AttemptSealedError, JournalError):
                self._report_unrecorded()

    async def wait(self) -> None:
        """Returns once every write noted so far counts against a retry."""

    def _report_unrecorded(self) -> None:
        with suppress(AttemptSealedError):
            self._attempt.report(cleanup=_UNRECORDED)


class AsyncMarks(Marks):
    """An event handler runs on the caller's loop, so it leaves the journal's write to a task."""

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
        try:
            await self.amark()
        except (AttemptSealedError, JournalError):
            self._report_unrecorded()
