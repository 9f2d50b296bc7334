"""What a journal needs from its storage, and the one way that steps reach it."""

import logging
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from .. import explain
from ._model import QUARANTINED, Claim, Event, OperationState, Record, Step

logger = logging.getLogger("recovery_evidence")

REENTERED = "the journal was used from a signal handler or finalizer in the middle of a step"

A = TypeVar("A")
_P = ParamSpec("_P")

Change = tuple[Record, Record, Event | None]  # before, after, why
Stamped = tuple[Event, Claim | None, float, str, int]  # whose attempt, Unix time, host, pid


class Store(Protocol):
    """Only loads, applies and stores. Every decision is the state machine's."""

    def load(self, name: str) -> Record:
        """The record; `NEW` or `MAYBE_LOST` for an unknown name."""

    def apply(self, name: str, step: Callable[[Record, A], Step], argument: A) -> Change:
        """Atomically store `step(record, argument)`. A step is pure, and may be run again."""

    def events(self, name: str) -> list[Stamped]:
        """Oldest first."""

    def scan(self, state: OperationState | None) -> Iterator[tuple[str, str | None]]:
        """Each known name with its intent, in the order of the names."""


def take_step(
    store: Store,
    name: str,
    step: Callable[Concatenate[Record, _P], Step],
    *args: _P.args,
    **kwargs: _P.kwargs,
) -> Record:
    """Apply a step, and log it if it quarantines or comes late."""
    before, after, event = store.apply(name, lambda record, _: step(record, *args, **kwargs), None)
    log_change(name, before, after, event)
    return after


def log_change(name: str, before: Record, after: Record, event: Event | None) -> None:
    # Names go through %r and causes stay out: both can hold anything.
    if event is None:
        return
    if after.state is QUARANTINED and before.state is not QUARANTINED:
        assert after.evidence is not None
        assert after.claim is not None
        reasons = ", ".join(reason.value for reason in explain(after.evidence))
        message = "operation %r is quarantined at attempt %d (%s): %s"
        logger.warning(message, name, after.claim.number, event.name, reasons)
    elif event.late:
        message = "operation %r stays %s after a fenced owner's result (%s)"
        logger.warning(message, name, after.state.value, event.name)
