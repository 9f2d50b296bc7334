"""Contexts that a block may use in place of its own, and whose traffic we therefore miss.

Pages prove nothing here: one can open and close within the block, and `context.request` needs none.
So every such context counts, even an empty one.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Ownership:
    """The contexts of one browser that belong to attempts, whichever watcher made them."""

    def __init__(self) -> None:
        self.contexts: weakref.WeakSet[object] = weakref.WeakSet()
        self.being_made = 0


_by_browser: weakref.WeakKeyDictionary[object, _Ownership] = weakref.WeakKeyDictionary()


class Strays:
    """Collects the contexts that the browser has at any moment from `start` to `stop`."""

    def __init__(self, browser: Any) -> None:
        self._browser = browser
        self._owned = _by_browser.setdefault(browser, _Ownership())
        self._seen: list[object] = []

    @contextmanager
    def making_own(self) -> Iterator[None]:
        self._owned.being_made += 1
        try:
            yield
        finally:
            self._owned.being_made -= 1

    def own(self, context: object) -> None:
        self._owned.contexts.add(context)

    def start(self) -> None:
        self._seen.extend(self._browser.contexts)
        self._browser.on("context", self._on_context)

    def stop(self) -> None:
        self._browser.remove_listener("context", self._on_context)

    def found(self) -> bool:
        return any(context not in self._owned.contexts for context in self._seen)

    def is_certain(self) -> bool:
        """The browser announces a context just before the attempt that asked for it gets it."""
        return not (self._owned.being_made and self.found())

    def _on_context(self, context: object) -> None:
        self._seen.append(context)
