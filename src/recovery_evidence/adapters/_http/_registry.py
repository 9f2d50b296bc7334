"""The watched clients of this process. Being listed here keeps no client alive."""

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._watcher import HttpWatcher

# By the id of the client, which stays in use for as long as its watcher holds the client.
_watchers: "weakref.WeakValueDictionary[int, HttpWatcher]" = weakref.WeakValueDictionary()


def register(client: object, watcher: "HttpWatcher") -> None:
    _watchers[id(client)] = watcher


def is_watched(client: object) -> bool:
    watcher = _watchers.get(id(client))
    return watcher is not None and watcher._is_installed()


def all_watchers() -> "list[HttpWatcher]":
    # `valuerefs` copies in one step, so another thread may watch a client meanwhile.
    return [watcher for each in _watchers.valuerefs() if (watcher := each()) is not None]
