"""Stands between a journal and its server, counts the requests, and fails on a script."""

import select
import socket
import threading

from tests.support.fault_server import HOST, Listener
from tests.support.postgres import url_at

_READY = b"Z\0\0\0\5"  # then one byte, and the server's turn is over


class PostgresProxy(Listener):
    """`script` maps the number of a request, not counting logins, to one of these:

    - "lose request" and "lose reply" close the connection;
    - "swallow reply" leaves it open, and says nothing;
    - "delay" closes it, and passes the request on only at `deliver`.
    """

    def __init__(self, server):
        super().__init__()
        self.server, self.url = server, url_at(self.port)
        self.requests, self.script = 0, {}
        self._go, self._delivered = threading.Event(), threading.Event()
        self.open()

    def fail_next(self, how, skip=0):
        self.script[self.requests + 1 + skip] = how

    def deliver(self):
        """Returns once the server has answered the delayed request."""
        self._go.set()
        assert self._delivered.wait(30)

    def serve(self, client):
        with socket.create_connection((HOST, self.server.port), timeout=30) as server:
            is_clients_turn = False
            while not self.closed.is_set():
                for source in select.select([client, server], [], [], 1)[0]:
                    if not (data := source.recv(1 << 20)):
                        return
                    if source is server:
                        is_clients_turn = data[:-1].endswith(_READY)
                        client.sendall(data)
                        continue
                    if is_clients_turn and not data.startswith(b"X"):  # which says goodbye
                        is_clients_turn = False
                        self.requests += 1
                        if how := self.script.pop(self.requests, None):
                            self.misbehave(how, client, server, data)
                            return
                    server.sendall(data)

    def misbehave(self, how, client, server, request):
        if how == "delay":
            client.shutdown(socket.SHUT_RDWR)
            self._go.wait(60)
        if how != "lose request":
            server.sendall(request)
            while (reply := server.recv(1 << 20)) and not reply[:-1].endswith(_READY):
                pass
        if how == "delay":
            self._delivered.set()
        if how == "swallow reply":
            client.recv(1)
