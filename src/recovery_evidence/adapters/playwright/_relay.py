"""The loopback proxy of one attempt's browser context: its port, password and threads.

The relay only moves bytes. It hands each request to the HTTP layer's `Forwarder`, which marks it,
refuses it or sends it. Each connection has a thread, so the relay keeps working while the caller
is inside a blocking call, and waits for the journal off any event loop.
"""

import base64
import contextvars
import secrets
import socket
import threading
from contextlib import suppress

from ..._bounds import MAX_RELAY_CONNECTIONS
from ...recording import Attempt
from ...recording._for_adapters import has_ended
from .._http import Forwarder
from ._connection import BrowserConnection, is_readable

_USERNAME = "recovery-evidence"
_TICK_SECONDS = 0.05


class Relay:
    """Listens from the moment it is made. Make it inside the attempt whose requests it forwards."""

    def __init__(self, attempt: Attempt, forwarder: Forwarder) -> None:
        self._attempt = attempt
        self._forwarder = forwarder
        self._context = contextvars.copy_context()  # it carries the attempt into our threads
        password = secrets.token_hex(16)
        self._authorization = b"Basic " + base64.b64encode(f"{_USERNAME}:{password}".encode())
        self._connections: dict[BrowserConnection, threading.Thread] = {}
        self._is_closed = False
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=MAX_RELAY_CONNECTIONS)
        self._listener.settimeout(_TICK_SECONDS)
        proxy = {
            "server": f"http://127.0.0.1:{self._listener.getsockname()[1]}",
            "bypass": "<-loopback>",  # Chromium would otherwise reach local sites directly
            "username": _USERNAME,
            "password": password,
        }
        # The only certificate that the browser sees is ours. The client checks the site's.
        self.context_options = {"proxy": proxy, "ignore_https_errors": True}
        self._thread = threading.Thread(target=self._run, name="browser relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Forward nothing more, and cut every open stream. This does not wait for the threads."""
        self._is_closed = True
        self._forwarder.close()
        for connection in self._connections.copy():
            connection.abort()

    def has_stopped(self) -> bool:
        threads = (self._thread, *self._connections.copy().values())
        return not any(thread.is_alive() for thread in threads)

    def _run(self) -> None:
        try:
            # A signal's exception can skip the watcher's exit, so we also ask the attempt.
            while not (self._is_closed or has_ended(self._attempt)):
                if is_readable(self._listener, _TICK_SECONDS):
                    with suppress(OSError):  # the browser may have given up on it already
                        self._serve(self._listener.accept()[0])
                for connection, thread in self._connections.copy().items():
                    if thread.is_alive():
                        connection.notice_hang_up()
                    else:
                        del self._connections[connection]
        finally:
            self._listener.close()
            self.close()

    def _serve(self, accepted: socket.socket) -> None:
        if len(self._connections) >= MAX_RELAY_CONNECTIONS:
            accepted.close()
            return
        connection = BrowserConnection(accepted, self._authorization, self._forwarder)
        thread = threading.Thread(
            target=self._context.copy().run,
            args=(connection.serve,),
            name="browser relay connection",
            daemon=True,
        )
        self._connections[connection] = thread
        thread.start()
