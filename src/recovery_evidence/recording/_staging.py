"""Lets a check see the steps of journals, and end a dead worker's attempts. Only for `testing`.

`Worker` stages a death inside one process. The functions below it are for a real kill of a fork.
"""

import logging
import math
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, NoReturn, Protocol

from .. import InterruptionKind
from . import _context
from ._attempt.attempt import surrounding_owner
from ._context import before_step
from ._core import machine
from ._core.model import ALL_FACTS, OperationState, Record, Step, Stored
from ._storage.recorder import Recorder


@contextmanager
def journal_warnings_hidden() -> Iterator[None]:
    """A check causes quarantines on purpose. The errors of the caller's own hooks still show."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    logger = logging.getLogger("recovery_evidence")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


class StepObserver(Protocol):
    def __call__(self, operation: str, *, is_in_context: bool) -> None: ...


@contextmanager
def noting_steps(observer: StepObserver) -> Iterator[None]:
    """Tell the observer of each step in this process, and whether this context led to it."""
    is_inside = ContextVar("recovery_evidence.is_inside", default=False)

    def hook(recorder: Recorder, name: str) -> None:
        observer(name, is_in_context=is_inside.get())

    token = is_inside.set(True)
    _context.step_hooks.append(hook)
    try:
        yield
    finally:
        _context.step_hooks.remove(hook)
        is_inside.reset(token)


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
        token, self._is_at_work = before_step.set(self._before_step), True
        try:
            yield
        finally:
            self._is_at_work = False
            before_step.reset(token)

    def die(self) -> NoReturn:
        self.is_dead = True
        # A plain thread has a context of its own, which lacks the hook, so it gets one now.
        if before_step.get() != self._before_step:
            before_step.set(self._before_step_in_thread)
            owner = surrounding_owner()
            for each in owner.chain() if owner else ():
                self._touched[each.recorder, each.plan.name] = None
        raise Death

    def end_its_attempts(self) -> bool:
        """End what it left running, as its supervisor would, and say whether there was anything."""
        touched, self._touched = self._touched, {}
        changes = [
            recorder.take(name, partial(_end_if_newer, name, earlier))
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


class Touched(NamedTuple):
    """An operation on which a process was about to take a step."""

    pickled_store: bytes  # it may hold a password, so it goes only from a fork to its parent
    name: str
    pid: int


def report_touched_operations(report: Callable[[Touched], None]) -> None:
    """Report each operation of a durable journal before its first step. Call it only in a fork."""
    reported: set[tuple[str, str, int]] = set()

    def report_once(recorder: Recorder, name: str) -> None:
        if (key := (recorder.location, name, os.getpid())) not in reported:
            store = recorder._store
            try:
                # A PostgreSQL store refuses to be pickled, and offers a way to open it again.
                pickled_store = pickle.dumps(getattr(store, "reopen", store))
            except TypeError:  # a journal in memory, which dies with the fork
                return
            report(Touched(pickled_store, name, os.getpid()))
            reported.add(key)

    _context.step_hooks.append(report_once)


def end_attempts(operations: Sequence[Touched]) -> bool:
    """End what these dead processes left running, and say whether there was anything."""
    has_ended_any = False
    for pickled_store in {each.pickled_store for each in operations}:
        store = pickle.loads(pickled_store)
        with closing(Recorder(store() if callable(store) else store, None, None)) as recorder:
            for each in operations:
                if each.pickled_store == pickled_store:
                    _, event = recorder.take(each.name, partial(_end_if_held_by, each))
                    has_ended_any |= event is not None
    return has_ended_any


def _end_if_newer(name: str, earlier_token: int | None, stored: Stored) -> Step:
    claim = stored.record.claim
    is_newer = claim is not None and claim.token != earlier_token
    return _end(name, stored.record) if is_newer else (stored.record, None)


def _end_if_held_by(touched: Touched, stored: Stored) -> Step:
    claim = stored.record.claim
    is_theirs = claim is not None and claim.pid == touched.pid
    return _end(touched.name, stored.record) if is_theirs else (stored.record, None)


def _end(name: str, record: Record) -> Step:
    """End a running attempt's lease at once. Without one, recover it as its supervisor would."""
    claim = record.claim
    if record.state is not OperationState.RUNNING or claim is None:
        return record, None
    if claim.lease_seconds is not None:
        return machine.expire(record, math.inf)
    kind, note = InterruptionKind.PROCESS_EXIT, "a check staged its owner's death"
    return machine.recover(record, name, claim.number, kind, ALL_FACTS, note)
