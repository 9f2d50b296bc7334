"""The relay's port, password and threads.

Each connection has a thread, so the relay keeps working while the caller is inside a blocking
call, and waits for the journal off any event loop.
"""

import base64
import contextvars
import secrets
import socket
import threading
from contextlib import ExitStack, suppress

from ...._util.bounds import MAX_RELAY_CONNECTIONS
from ....recording import Attempt
from ....recording._internal import call_outside_attempts, has_ended
from .clients import Clients
from .connection import BrowserConnection
from .forwarder import Forwarder
from .sockets import is_readable, shut_down

_USERNAME = "recovery-evidence"
_TICK_SECONDS = 0.05


class Relay:
    """Listens from the moment it is made. Make it inside the attempt whose requests it forwards."""

    def __init__(self, attempt: Attempt, clients: Clients) -> None:
        self.was_reached = False
        self._owned = ExitStack()
        self.forwarder = Forwarder(attempt, self._owned.enter_context(clients.open()))
        self._context = contextvars.copy_context()  # what a hook sends belongs to the attempt too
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
        call_outside_attempts(self._thread.start)  # or it would count as work beside the attempt

    def close(self) -> None:
        """Forward nothing more, and cut every open stream. This does not wait for the threads."""
        self._is_closed = True
        self.forwarder.close()
        for connection in self._connections.copy():
            connection.abort()
        shut_down(self._listener)

    def has_stopped(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            # A signal's exception can skip the watcher's exit, so we also ask the attempt.
            while not (self._is_closed or has_ended(self.forwarder.attempt)):
                if is_readable(self._listener, _TICK_SECONDS):
                    with suppress(OSError):  # the browser may have given up on it already
                        self._serve(self._listener.accept()[0])
                self._notice_hang_ups()
                for ended in [
                    each for each, its in self._connections.items() if not its.is_alive()
                ]:
                    del self._connections[ended]
        finally:
            self.close()
            self._listener.close()
            for thread in filter(threading.Thread.is_alive, self._connections.values()):
                thread.join()
            self._owned.close()

    def _notice_hang_ups(self) -> None:
        for connection in self._connections.copy():
            connection.notice_hang_up()

    def _serve(self, accepted: socket.socket) -> None:
        self.was_reached = True
        if len(self._connections) >= MAX_RELAY_CONNECTIONS:
            accepted.close()
            return
        connection = BrowserConnection(
            accepted, self._authorization, self.forwarder, before_write=self._notice_hang_ups
        )
        thread = self._connections[connection] = threading.Thread(
            target=self._context.copy().run,
            args=(connection.serve,),
            name="browser relay connection",
            daemon=True,
        )
        thread.start()
