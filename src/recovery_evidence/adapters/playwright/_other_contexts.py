"""Strays, which are contexts of a browser that belong to no attempt.

A block may use one by mistake, in place of the context that the watcher gave it, and we would miss
that traffic. Looking for its pages proves nothing: a page can open and close within the block, and
`context.request` needs none. So every stray counts, even an empty one.
"""

import logging
import weakref
from collections.abc import Callable
from typing import Any

from ..._util.bounds import MAX_NEW_CONTEXT_SECONDS
from ...recording import Attempt
from ...recording._internal import has_ended, note_unmarked_effect, refuse_lease
from . import _tasks

logger = logging.getLogger("recovery_evidence")


class _Ownership:
    """The contexts of one browser that belong to attempts, whichever watcher made them."""

    def __init__(self) -> None:
        self.contexts: weakref.WeakSet[object] = weakref.WeakSet()
        self.being_made: set[object] = set()  # one member for each attempt that waits for its own


_by_browser: weakref.WeakKeyDictionary[object, _Ownership] = weakref.WeakKeyDictionary()


class Strays:
    """Collects the contexts that the browser has at any moment from `start` to `stop`.

    The browser announces a context just before the attempt that asked for it gets it. So while any
    attempt waits for its context, a new one cannot be told from a stray.
    """

    def __init__(self, browser: Any) -> None:
        self._browser = browser
        self._owned = _by_browser.setdefault(browser, _Ownership())
        self._seen: list[object] = []
        self._on_new: Callable[[Any], None] | None = None
        self._is_started = False

    def begin_making_own(self) -> None:
        self._owned.being_made.add(self)

    def own(self, context: object) -> None:
        self._owned.contexts.add(context)

    def end_making_own(self) -> None:
        self._owned.being_made.discard(self)

    def start(self, on_new: Callable[[Any], None] | None = None) -> None:
        if not self._is_started:
            self._is_started, self._on_new = True, on_new
            self._seen.extend(self._browser.contexts)
            self._browser.on("context", self._on_context)

    def stop(self) -> None:
        if self._is_started:
            self._is_started, self._on_new = False, None
            self._browser.remove_listener("context", self._on_context)

    def is_stray(self, context: object) -> bool:
        return context not in self._owned.contexts

    def found(self) -> bool:
        return any(map(self.is_stray, self._seen))

    def is_certain(self) -> bool:
        """Whether `found` can be believed."""
        return not (self._owned.being_made and self.found())

    def certainty_of(self, context: object) -> Callable[[], bool]:
        """Gives a test for when `is_stray` can be believed of a context that is new just now."""
        owned, claimants = self._owned, self._owned.being_made.copy()
        return lambda: context in owned.contexts or claimants.isdisjoint(owned.being_made)

    def _on_context(self, context: object) -> None:
        self._seen.append(context)
        if self._on_new is not None:
            self._on_new(context)


class LeaseGuard:
    """Keeps a lease's promise that no page writes around the relay.

    When a lease expires with no mark, another worker may take the operation. A page behind the
    relay can do no harm then, as its next write is refused. A page in any other context could.
    """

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
