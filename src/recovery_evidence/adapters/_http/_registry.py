"""The watched clients of this process. Being listed here keeps no client alive."""

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._watcher import HttpWatcher

# By the id of the client, which stays in use for as long as its watcher holds the client.
_watchers: "weakref.WeakValueDictionary[int, HttpWatcher]" = weakref.WeakValueDictionary()

# A client whose hook was removed may have sent unseen. If it is then dropped or watched again,
# the list no longer shows that. So this is replaced each time, for open attempts to notice.
_last_loss = object()


def register(client: object, watcher: "HttpWatcher") -> None:
    if (replaced := _watchers.get(id(client))) is not None:
        note_leaving(replaced)
    _watchers[id(client)] = watcher
    watcher._is_listed = True


def note_leaving(watcher: "HttpWatcher") -> None:
    global _last_loss
    if watcher._is_listed and not watcher._is_installed():
        _last_loss = object()
    watcher._is_listed = False


def last_loss() -> object:
    return _last_loss


def is_watched(client: object) -> bool:
    watcher = _watchers.get(id(client))
    return watcher is not None and watcher._is_installed()


def all_watchers() -> "list[HttpWatcher]":
    # `valuerefs` copies in one step, so another thread may watch a client meanwhile.
    return [watcher for each in _watchers.valuerefs() if (watcher := each()) is not None]
