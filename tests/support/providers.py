"""The fault server in the part of an API provider, whose successes real SDKs accept."""

import zlib

from tests.support.fault_server import FaultServer, answer, read_body

JSON = "Content-Type: application/json"
SUCCESS = b'{"ok": true, "id": "17"}'
LOOK_UPS = ("/auth.test",)  # Slack sends these as POSTs


class Provider(FaultServer):
    """Besides the fault server's faults, it takes a function that answers on the connection.

    Like Stripe, it acts once for each Idempotency-Key.
    """

    def __init__(self, *faults, tls=False):
        self.keys = set()
        self.heads = []
        super().__init__(*faults, tls=tls)

    def exchange(self, connection, stream, method, path, headers):
        self.heads.append(headers)
        if self.take("503 before the body"):
            return answer(connection, 503, "Connection: close", body=s3_error("SlowDown"))
        if self.take("103 before the 100"):
            connection.sendall(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        if headers.get("expect") == "100-continue":
            connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        key = headers.get("idempotency-key")
        if method == "GET" or path in LOOK_UPS or key in self.keys:
            return read_body(stream, headers) and succeed(connection, headers)
        fault = self.faults[0] if self.faults else succeed
        commits = fault.startswith("commit, ") if isinstance(fault, str) else fault.commits
        if key and commits:
            self.keys.add(key)
        if isinstance(fault, str):
            return super().exchange(connection, stream, method, path, headers)
        self.take(fault)
        if not read_body(stream, headers):
            return False
        if commits:
            self.committed.append(path)
        return fault(connection, headers)


def reply(status, body, *headers, commits):
    def send(connection, _):
        answer(connection, status, *headers, body=body)
        return True

    send.commits = commits
    return send


def succeed(connection, headers):
    is_s3 = "/s3/" in headers.get("authorization", "")
    body = b"<Result/>" if is_s3 else SUCCESS
    vendors = (f"x-amz-crc32: {zlib.crc32(body)}", "X-Elastic-Product: Elasticsearch")
    answer(connection, 200, JSON, *vendors, body=body)
    return True


succeed.commits = True


def s3_error(code):
    return f"<Error><Code>{code}</Code></Error>".encode()


def aws_error(status, code, *, commits=False):
    return reply(status, f'{{"__type": "{code}"}}'.encode(), JSON, commits=commits)
