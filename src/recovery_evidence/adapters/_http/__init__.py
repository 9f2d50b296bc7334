"""What the HTTP adapters share. Nothing here knows a client library.

An adapter subclasses `HttpWatcher`, and makes one `Hop` for each request that is about to leave.
"""

from ._authors import BLIND, MOCKS, Sight, author, class_version, is_unpatched, wrong_client
from ._call import Call
from ._hop import Hop
from ._ledger import Outgoing
from ._watcher import Hook, HttpWatcher

__all__ = [
    "BLIND",
    "MOCKS",
    "Call",
    "Hook",
    "Hop",
    "HttpWatcher",
    "Outgoing",
    "Sight",
    "author",
    "class_version",
    "is_unpatched",
    "wrong_client",
]
