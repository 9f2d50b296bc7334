"""Two loops pay through the same two faults. One charges twice.

The gateway first refuses the connection. Then it takes the charge, and drops the connection
without an answer. After that it works. The counts at the end are the gateway's own.
"""

import socket
import threading

from recovery_evidence import (
    Cause,
    CleanupFacts,
    ExternalEffectDisposition,
    InterruptionEvidence,
    InterruptionKind,
    RetryDisposition,
    decide,
    explain,
)

TRIES = 3


class Gateway:
    """A loopback payment server. Its port refuses connections until `start`."""

    def __init__(self):
        self.charges = 0
        self.started = False
        self.listener = socket.socket()
        self.listener.bind(("127.0.0.1", 0))
        self.address = self.listener.getsockname()

    def start(self):
        if not self.started:
            self.started = True
            self.listener.listen()
            threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            connection, _ = self.listener.accept()
            with connection, connection.makefile("rb") as request:
                if request.readline() == b"charge\n":
                    self.charges += 1
                    if self.charges > 1:
                        connection.sendall(b"paid\n")


def charge(connection):
    connection.sendall(b"charge\n")
    if not connection.recv(16):
        raise ConnectionResetError("the gateway hung up")


def naive_loop(gateway):
    for number in range(1, TRIES + 1):
        try:
            with socket.create_connection(gateway.address, timeout=5) as connection:
                charge(connection)
        except OSError as error:
            print(f"  try {number}: {type(error).__name__}, retrying")
            gateway.start()
        else:
            print(f"  try {number}: paid")
            return


def evidence_loop(gateway):
    for number in range(1, TRIES + 1):
        effect = ExternalEffectDisposition.INTERRUPTED_BEFORE_EXTERNAL_EFFECT
        connection = socket.socket()
        try:
            with connection:
                connection.settimeout(5)
                connection.connect(gateway.address)
                effect = ExternalEffectDisposition.MAY_HAVE_COMMITTED  # before the first byte
                charge(connection)
        except OSError as error:
            closed = connection.fileno() == -1  # the socket is all that this attempt held
            evidence = InterruptionEvidence(
                kind=InterruptionKind.ERROR,
                effect=effect,
                cleanup=CleanupFacts(
                    context_closed=closed, resources_reclaimed=closed, evidence_finalized=True
                ),
                causes=(Cause.from_exception(error),),
            )
            verdict = decide(evidence)
            print(f"  try {number}: {type(error).__name__}, {verdict.value}")
            if verdict is not RetryDisposition.SAFE_TO_RETRY:
                for reason in explain(evidence):
                    print(f"    {reason.value}: {reason.remedy}")
                return
            gateway.start()
        else:
            print(f"  try {number}: paid")
            return


if __name__ == "__main__":
    for title, loop in (("Naive loop", naive_loop), ("Evidence loop", evidence_loop)):
        print(title)
        gateway = Gateway()
        loop(gateway)
        print(f"  charges counted by the server: {gateway.charges}")
