"""A loopback server whose answers come from a function, for flows that a script cannot tell."""

from http.server import BaseHTTPRequestHandler

from tests.support.fault_server import Listener, answer


class AppServer(Listener):
    """`app(request)` gives a status, a body and any header lines. `requests` lists what came."""

    def __init__(self, app):
        super().__init__()
        self.app, self.requests = app, []
        self.open()

    def serve(self, connection):
        _Request(connection, None, self)


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        status, body, *headers = self.server.app(self)
        answer(self.connection, status, *headers, body=body)

    do_GET = do_POST = do_PUT = do_DELETE = respond
