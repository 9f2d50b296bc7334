"""What the HTTP adapters share. Nothing here imports a client library.

An adapter subclasses `HttpWatcher`, and makes one `Hop` for each request that is about to leave.
The hop marks the current attempt, and writes how the request ended into that attempt's `Ledger`.
The next hop asks the ledger whether it would repeat a request that may have acted.
"""

from ._aws_tokens import is_trusted_token
from ._call import ClientCall
from ._coverage import (
    MOCKS,
    NO_COVERAGE,
    HookCoverage,
    class_version,
    defining_package,
    is_unpatched,
    wrong_client,
)
from ._forwarding import Forwarder, Forwarding, Headers, PageRequest, ResponseHead, shut_down
from ._hop import Hop
from ._outgoing import Outgoing
from ._unwatched import note_watched
from ._watched_clients import watched_clients
from ._watcher import Hook, HttpWatcher, Settings

__all__ = [
    "MOCKS",
    "NO_COVERAGE",
    "ClientCall",
    "Forwarder",
    "Forwarding",
    "Headers",
    "Hook",
    "HookCoverage",
    "Hop",
    "HttpWatcher",
    "Outgoing",
    "PageRequest",
    "ResponseHead",
    "Settings",
    "class_version",
    "defining_package",
    "is_trusted_token",
    "is_unpatched",
    "note_watched",
    "shut_down",
    "watched_clients",
    "wrong_client",
]
