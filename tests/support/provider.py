"""A loopback provider of orders, with seven ordinary faults, and the calls that a worker makes.

    with OrderProvider() as provider:
        provider.arm("order-1", "killed after the commit")  # only the first try meets it
        ...                                                 # drive the work, in any process
        provider.land("order-1")                            # a late request arrives at last
        assert provider.commits["order-1"] == 1

The work is `place_order(client, provider.url, order, require_attempt().reference)`, and its hooks
are `find_order` and `void_reference`. A "killed" fault sends SIGKILL to the process that called
`place_order`. Orders are independent, so one provider can serve many at once.
"""

import collections
import json
import os
import signal
import socket
import threading
from urllib.parse import urlsplit

from recovery_evidence.recording import Found
from tests.support.fault_server import Listener, answer, read_head, reset

LATE = "commit after the client gave up"
FAULTS = (
    "refused connection",
    "reset before the read",
    "commit, then a reset",
    "commit, then a hang",
    LATE,
    "killed before the send",
    "killed after the commit",
)
UNANSWERED = ("commit, then a hang", LATE)
# Only a request that will get no answer has a short timeout, so a busy machine adds no fault.
PATIENT_SECONDS, IMPATIENT_SECONDS = 30, 0.1


def place_order(client, url, order, reference=None, key=None):
    """POST the order with an httpx or requests client, and give its receipt."""
    fault, target = _ask(url, "/plan", order=order)
    if fault == "killed before the send":
        os.kill(os.getpid(), signal.SIGKILL)
    response = client.post(
        f"{target}/orders",
        json={"order": order, "reference": reference, "fault": fault},
        headers={"Idempotency-Key": key} if key else {},
        timeout=(PATIENT_SECONDS, IMPATIENT_SECONDS if fault in UNANSWERED else PATIENT_SECONDS),
    )
    if fault == "killed after the commit":
        os.kill(os.getpid(), signal.SIGKILL)
    response.raise_for_status()
    return response.json()


def find_order(snapshot, url, order):
    """It sees every commit so far, but no request that is still on its way."""
    receipt = _ask(url, "/find", order=order)
    return None if receipt is None else Found(receipt)


def void_reference(snapshot, url, order):
    """From now on, a request with the snapshot's reference is refused."""
    return _ask(url, "/void", order=order, reference=snapshot.reference)


def receipt_of(order):
    return f"receipt of {order}"


def _ask(url, path, **fields):
    """It uses a bare socket, so that no attempt sees these calls."""
    address, body = urlsplit(url), json.dumps(fields)
    with socket.create_connection((address.hostname, address.port), PATIENT_SECONDS) as connection:
        head = f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        with connection.makefile("rb") as stream:
            return json.loads(stream.read().partition(b"\r\n\r\n")[2])


class _Resetter(Listener):
    def serve(self, connection):
        connection.recv(1, socket.MSG_PEEK)
        reset(connection)


class OrderProvider(Listener):
    """`commits` counts each order's commits. It commits once for each Idempotency-Key."""

    def __init__(self):
        super().__init__()
        self.commits = collections.Counter()
        self.lock = threading.Condition()
        self.armed, self.calls_left, self.on_its_way = {}, {}, {}
        self.voided, self.keys, self.unread = set(), set(), set()
        self.refuser, self.resetter = Listener(), _Resetter().open()
        self.open()

    def __exit__(self, *_):
        super().__exit__()
        self.refuser.__exit__()
        self.resetter.__exit__()

    def arm(self, order, fault, late_by=2):
        """A late request lands after `late_by` more orders, voids and finds, or on `land`."""
        assert fault in FAULTS, fault
        with self.lock:
            self.armed[order] = fault
            self.calls_left[order] = late_by

    def land(self, order):
        """Let the order's late request arrive now, if it has one. It commits unless it is void."""
        with self.lock:
            self.catch_up(order)
            if order in self.on_its_way:
                self.commit(order, *self.on_its_way.pop(order))

    def catch_up(self, order):
        """On a busy machine, a client can give up before its request was even read."""
        self.lock.wait_for(lambda: order not in self.unread, 5)
        self.unread.discard(order)

    def commit(self, order, reference, key):
        if reference in self.voided:
            return False
        if key is None or key not in self.keys:
            self.keys.add(key)
            self.commits[order] += 1
        return True

    def serve(self, connection):
        with connection.makefile("rb") as stream:
            if (head := read_head(stream)) is None:
                return
            _, path, headers = head
            length = int(headers["content-length"])
            if len(body := stream.read(length)) < length:
                return
        request = json.loads(body)
        with self.lock:
            status, reply = self.handle(path, headers.get("idempotency-key"), **request)
        if request.get("fault") == "commit, then a reset":
            reset(connection)
        elif request.get("fault") in UNANSWERED:
            connection.recv(1)  # until the client gives up
        else:
            answer(connection, status, "Connection: close", body=json.dumps(reply).encode())

    def handle(self, path, key, order, reference=None, fault=None):
        if path == "/plan":
            fault = self.armed.pop(order, None)
            if fault in UNANSWERED:
                self.unread.add(order)
            targets = {"refused connection": self.refuser, "reset before the read": self.resetter}
            return 200, (fault, targets.get(fault, self).url)
        if fault in UNANSWERED:
            self.unread.discard(order)
            self.lock.notify_all()
        self.catch_up(order)
        if fault == LATE:
            self.on_its_way[order] = reference, key
            return None, None
        if order in self.on_its_way:
            self.calls_left[order] -= 1
            if self.calls_left[order] < 0:
                self.land(order)
        if path == "/find":
            return 200, receipt_of(order) if self.commits[order] else None
        if path == "/void":
            self.voided.add(reference)
            return 200, True
        return (200, receipt_of(order)) if self.commit(order, reference, key) else (409, "void")
