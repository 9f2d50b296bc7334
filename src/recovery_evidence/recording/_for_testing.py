"""A worker whose death can be staged inside one process. Only `testing` may use it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from .. import InterruptionKind
from ._context import before_step
from ._core import machine
from ._core.facts import ALL_FACTS
from ._core.model import OperationState, Step, Stored
from ._live.attempt import surrounding_owner
from ._recorder import Recorder


class Death(BaseException):
    """Unwinds a dead worker's stack. Each step that it still tries raises it again."""


class Worker:
    """The code that runs under `at_work`, and in the contexts copied from there."""

    def __init__(self) -> None:
        self.is_dead = False
        self._is_at_work = False
        # For each operation that it touched, the token of the attempt that was there before it.
        self._touched: dict[tuple[Recorder, str], int | None] = {}

    @contextmanager
    def at_work(self) -> Iterator[None]:
        way_back, self._is_at_work = before_step.set(self._before_step), True
        try:
            yield
        finally:
            self._is_at_work = False
            before_step.reset(way_back)

    def die(self) -> NoReturn:
        self.is_dead = True
        if before_step.get() != self._before_step:  # a plain thread, which has its own context
            before_step.set(self._before_step_in_thread)
            owner = surrounding_owner()
            for each in owner.chain() if owner else ():
                self._touched[each.recorder, each.plan.name] = None
        raise Death

    def end_its_attempts(self) -> bool:
        """Do as a supervisor that saw it die, and say whether anything was left running."""
        touched, self._touched = self._touched, {}
        changes = [
            recorder.take(name, partial(_end, name, earlier))
            for (recorder, name), earlier in touched.items()
        ]
        return any(event for _, event in changes)

    def _before_step(self, recorder: Recorder, name: str) -> None:
        if self.is_dead:
            raise Death
        if (recorder, name) not in self._touched:
            claim = recorder.read(name).record.claim
            self._touched[recorder, name] = None if claim is None else claim.token

    def _before_step_in_thread(self, recorder: Recorder, name: str) -> None:
        if self._is_at_work:  # afterwards, a pool may lend the thread to the next worker
            raise Death


def _end(name: str, earlier_token: int | None, stored: Stored) -> Step:
    record, claim = stored.record, stored.record.claim
    if record.state is not OperationState.RUNNING or claim is None or claim.token == earlier_token:
        return record, None
    if claim.lease_seconds is not None:
        return machine.expire(record, math.inf)
    kind, note = InterruptionKind.PROCESS_EXIT, "check_at_most_once staged its owner's death"
    return machine.recover(record, name, claim.number, kind, ALL_FACTS, note)
