"""A fresh Chromium context for each attempt, sync and async. Needs the `playwright` extra."""

from ..._util.extras import needs_extra

with needs_extra("playwright"):
    from ._watcher import AsyncWatcher, SyncWatcher, watch

__all__ = ["AsyncWatcher", "SyncWatcher", "watch"]
