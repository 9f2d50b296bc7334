"""Ways to bring an operation into a state."""

import contextvars
import time
from contextlib import contextmanager, suppress

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import OperationState, manual
from tests.support import CLEAN

READY, RUNNING, COMPLETED, QUARANTINED, WITHDRAWN = OperationState

SHORT = 0.005  # a lease that a test waits out


def fail(operation, *watchers, marked, error=None):
    """Run one attempt that raises, and give back the exception."""
    error = error or OSError("secret")
    with suppress(type(error)), operation.attempt(manual, *watchers) as attempt:
        if marked:
            attempt.begin_effect()
        raise error
    return error


def succeed(operation, receipt="r-1"):
    with operation.attempt(manual) as attempt:
        attempt.set_receipt(receipt)


def recover(operation, attempt=1, kind=InterruptionKind.PROCESS_EXIT, cleanup=CLEAN):
    return operation.recover(attempt=attempt, kind=kind, cleanup=cleanup, note="it was killed")


def resolve(operation, committed, attempt=1, **more):
    return operation.resolve(attempt=attempt, committed=committed, note="checked", **more)


def outwait(operation):
    """Sleep until the running attempt's lease is over."""
    snapshot = operation.snapshot()
    time.sleep((snapshot.lease_ends_at - operation.history[-1].started_at).total_seconds() + 0.001)


def events(operation):
    return [[note.event for note in attempt.notes] for attempt in operation.history]


def leaking(error):
    @contextmanager
    def watcher(attempt):
        try:
            yield
        finally:
            raise error

    return watcher


def expired(operation, **options):
    """A live owner whose lease somebody has ended."""
    owner = Worker(operation, lease=SHORT, **options)
    outwait(operation)
    operation.reconcile()
    return owner


class Worker:
    """An open attempt in a context of its own, as another thread or process would hold it."""

    def __init__(self, operation, *watchers, marked=False, lease=None, voidable=False):
        self.context = contextvars.Context()
        self.gate = operation.attempt(manual, *watchers, lease=lease)
        self.attempt = self.context.run(self.gate.__enter__)
        self.reference = self.attempt.reference if voidable else None
        if marked:
            self.attempt.begin_effect()

    def end(self, error=None):
        self.context.run(self.gate.__exit__, error and type(error), error, None)
