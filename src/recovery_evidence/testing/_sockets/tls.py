"""A certificate for one check, and the wrappers with which Python's clients trust it.

An authority cannot be taken out of a client's context again. So the client's own context stays as
it is, and a connection to the check is made with another, which trusts the check alone.
"""

import gc
import inspect
import os
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..._util.extras import needs_extra
from .listener import HOST
from .patches import Patches
from .reach import Reach, as_name

with needs_extra("testing"):
    import trustme

_BUNDLE_BYTES = 50_000  # a larger file of authorities is a public bundle, and slow to load


def serve_and_trust(reach: Reach, address: tuple[str, int], patches: Patches) -> ssl.SSLContext:
    """Gives the server's context."""
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert(HOST, "localhost", *reach.hosts).configure_cert(server)
    server.num_tickets = 0  # a ticket would make a silent connection readable
    authority.configure_trust(client)
    client.check_hostname = False  # some clients give no name, and the authority signs nothing else

    bundles = _Bundles(patches)

    def wrap(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **options)
        name, connection = bound.arguments.get("server_hostname"), bound.arguments.get("sock")
        is_ours = as_name(name) == HOST or reach.lists(name)
        if isinstance(connection, socket.socket):
            with suppress(OSError):  # it is not connected yet
                is_ours = connection.getpeername() == address
        if is_ours:
            return original(client, *args[1:], **options)
        return bundles.use(original, *args, **options)

    patches.wrap(ssl.SSLContext, "wrap_socket wrap_bio", wrap)
    return server


class _Bundles:
    """Loads the public authorities into a context only when it needs them, or the check ends.

    Many clients make a context for each request, and that load would be most of a check's time.
    """

    def __init__(self, patches: Patches) -> None:
        self._lock = threading.RLock()
        self._owed: WeakKeyDictionary[ssl.SSLContext, list[Callable[..., None]]]
        self._owed = WeakKeyDictionary()
        patches.callback(self._load_all)
        patches.wrap(ssl.SSLContext, "set_default_verify_paths", self._put_off)
        patches.wrap(ssl.SSLContext, "load_verify_locations", self._put_off_if_large)
        patches.wrap(ssl.SSLContext, "get_ca_certs cert_store_stats", self.use)

    def _put_off(self, load: Callable[..., None], context: ssl.SSLContext) -> None:
        self._owed.setdefault(context, []).append(load)

    def _put_off_if_large(
        self,
        load: Callable[..., None],
        context: ssl.SSLContext,
        cafile: Any = None,
        capath: Any = None,
        cadata: Any = None,
    ) -> None:
        load = partial(load, cafile=cafile, capath=capath, cadata=cadata)
        if cafile and os.path.getsize(cafile) > _BUNDLE_BYTES:
            self._put_off(load, context)
        else:
            load(context)

    def use(
        self, method: Callable[..., Any], context: ssl.SSLContext, *args: Any, **options: Any
    ) -> Any:
        with self._lock:
            for load in self._owed.pop(context, ()):
                load(context)
        return method(context, *args, **options)

    def _load_all(self) -> None:
        if self._owed:
            gc.collect()  # most contexts are garbage by now
        for context in list(self._owed):
            with suppress(OSError):  # its file is gone
                self.use(id, context)
