"""One module for each outside system, and the names that all HTTP clients share.

`HttpWatcher` is what every client's `watch` returns. `watched_clients` is the watcher that stands
for all watched clients, whenever they were made.
"""

from ._http import HttpWatcher, watched_clients

__all__ = ["HttpWatcher", "watched_clients"]
