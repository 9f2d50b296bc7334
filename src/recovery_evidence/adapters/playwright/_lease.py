"""Keeps a lease's promise in a browser: no page may write around the relay.

When a lease expires with no mark, another worker may take the operation. A page behind the relay
can do no harm then, as its next write is refused. A page in any other context could.
"""

import logging
from collections.abc import Callable
from typing import Any

from ..._bounds import MAX_NEW_CONTEXT_SECONDS
from ...recording import Attempt
from ...recording._for_adapters import has_ended, note_unmarked_effect, refuse_lease
from . import _tasks
from ._strays import Strays

logger = logging.getLogger("recovery_evidence")


class LeaseGuard:
    def __init__(self, attempt: Attempt, strays: Strays) -> None:
        self._attempt = attempt
        self._strays = strays

    async def start(self, *, is_inside_another: bool) -> None:
        """Under a lease, refuse the contexts that exist now, and watch for new ones."""
        try:
            refuse_lease(self._attempt, "a browser with another context within reach")
        except ValueError:  # there is a lease, and this is the refusal if there is such a context
            self._strays.start(self._on_context)
            await _tasks.until_or(MAX_NEW_CONTEXT_SECONDS, self._strays.is_certain)
            if is_inside_another or self._strays.found():
                raise

    def _on_context(self, context: Any) -> None:
        is_certain = self._strays.certainty_of(context)
        if is_certain():
            self._count_if_stray(context)
        else:
            _tasks.start(self._judge_later(context, is_certain))

    async def _judge_later(self, context: Any, is_certain: Callable[[], bool]) -> None:
        await _tasks.until(is_certain)
        if not has_ended(self._attempt):
            self._count_if_stray(context)

    def _count_if_stray(self, context: Any) -> None:
        if self._strays.is_stray(context):
            # The owner may die before the attempt's end, so the journal has to hear of it now.
            # The context stays open: Playwright can hang a call that races its closing.
            note_unmarked_effect(self._attempt)
            logger.warning(
                "%r runs under a lease, and another context was made in its browser. That counts "
                "as a mark. Use only `watcher.context(attempt)`",
                self._attempt,
            )
