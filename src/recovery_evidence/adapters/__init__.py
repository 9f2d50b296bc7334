"""One module for each outside system. `HttpWatcher` is what every client's `watch` returns."""

from ._http import HttpWatcher

__all__ = ["HttpWatcher"]
