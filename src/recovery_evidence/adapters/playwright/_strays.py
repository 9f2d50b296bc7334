"""Finds strays: contexts of a browser that belong to no attempt.

A block may use one by mistake, in place of the context that the watcher gave it, and we would miss
that traffic. Looking for its pages proves nothing: a page can open and close within the block, and
`context.request` needs none. So every stray counts, even an empty one.
"""

import weakref
from collections.abc import Callable
from typing import Any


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
