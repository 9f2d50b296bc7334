"""A certificate for one check, and the wrappers with which Python's clients trust it.

An authority cannot be taken out of a client's context again. So the client's own context stays as
it is, and a connection to the check is made with another, which trusts the check alone.
"""

import inspect
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..._extras import needs_extra
from .listener import HOST
from .patches import Patches
from .reach import Reach

with needs_extra("testing"):
    import trustme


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

    def wrap(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **options)
        name, connection = bound.arguments.get("server_hostname"), bound.arguments.get("sock")
        is_ours = name == HOST or reach.lists(name)
        if isinstance(connection, socket.socket):
            with suppress(OSError):  # it is not connected yet
                is_ours = connection.getpeername() == address
        return original(client if is_ours else args[0], *args[1:], **options)

    patches.wrap(ssl.SSLContext, "wrap_socket wrap_bio", wrap)
    return server
