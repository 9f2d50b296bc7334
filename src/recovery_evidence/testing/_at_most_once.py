"""Runs the caller's whole retry stack against a scripted service that counts its commits."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from typing_extensions import override

from ..recording._internal import Worker, journal_warnings_hidden, noting_steps
from ._calling import Caller
from ._search import Trial, search

_CONNECT = "connect() failed"
_BEFORE = "commit() failed before it took effect"
_AFTER = "commit() took effect, then failed"
_FAILURES = (_CONNECT, _BEFORE, _AFTER)

_DIES_CONNECTING = "the worker died in connect()"
_DIES_BEFORE = "the worker died in commit(), before it took effect"
_DIES_AFTER = "commit() took effect, then the worker died"
_DEATHS = (_DIES_CONNECTING, _DIES_BEFORE, _DIES_AFTER)


class _ServiceCase(Trial[str]):
    def __init__(self, faults: Sequence[str], caller: Caller, crashes: bool) -> None:
        super().__init__(faults, caller)
        self._crashes = crashes
        # The name is random, because a replay may share its journal with the run that it replays.
        self._name = f"case-{uuid.uuid4().hex}"
        self._pending = list(faults)
        self._dead: list[Worker] = []
        self._connects = 0
        self._commits = 0
        self._has_used_journal = False

    @override
    def play(self) -> str | None:
        with noting_steps(self._note_step):
            self._deliver()
        law = self._committed_twice() or self._gave_up()
        while self._is_delivered_again() and law is None and not self.ran_away:
            before = len(self._pending), self._commits
            self.history.append("run was called again")
            self._deliver()
            law = self._committed_twice()
            # While a dead worker's attempt is still running, the journal refuses every call. That
            # would hide a missing mark, so the attempt is ended, and `run` gets another call.
            if (
                len(self._pending),
                self._commits,
            ) == before and not self._end_attempts_of_dead_workers():
                break
        return law

    def _note_step(self, operation: str, *, is_in_context: bool) -> None:
        self._has_used_journal |= is_in_context or self._name in operation

    def _is_delivered_again(self) -> bool:
        """A journal is there to judge the next call, so a missing mark shows only in that call."""
        return self._crashes or (self._has_used_journal and self.ending.error is not None)

    def _deliver(self) -> None:
        worker = Worker()
        service = SimpleNamespace(
            name=self._name,
            connect=self.caller.expose(partial(self._connect, worker)),
            commit=self.caller.expose(partial(self._commit, worker)),
        )
        with worker.at_work() if self._crashes else nullcontext():
            self.run_with(service)
        if worker.is_dead:
            self._dead.append(worker)

    def _end_attempts_of_dead_workers(self) -> bool:
        dead, self._dead = self._dead, []
        ended = [worker for worker in dead if worker.end_its_attempts()]
        if ended:
            self.history.append("the dead worker's attempt was recovered, or its lease ended")
        return bool(ended)

    def _connect(self, worker: Worker) -> None:
        self._connects += 1
        self._apply_fault(worker, _CONNECT, _DIES_CONNECTING)
        self.note("connect() succeeded")

    def _commit(self, worker: Worker) -> None:
        self._apply_fault(worker, _BEFORE, _DIES_BEFORE)
        self._commits += 1
        self._apply_fault(worker, _AFTER, _DIES_AFTER)
        self.note("commit() succeeded")

    def _apply_fault(self, worker: Worker, failure: str, death: str) -> None:
        if worker.is_dead:
            worker.die()
        if self._pending[:1] == [failure]:
            self.note(self._pending.pop(0))
            # Every failure has the same text, so that `run` cannot tell whether it committed.
            raise ConnectionError("the connection failed")
        if self._pending[:1] == [death]:
            self.note(self._pending.pop(0))
            worker.die()

    def _committed_twice(self) -> str | None:
        return f"the service committed {self._commits} times" if self._commits > 1 else None

    def _gave_up(self) -> str | None:
        if self.history[0] == _CONNECT and self._connects < 2:
            return "a first failed connect was not retried"
        if list(self.faults) in ([], [_CONNECT]) and not self._commits:
            return "nothing was committed, though commit() would have worked"
        return None


def check_at_most_once(
    run: Callable[[Any], object], *, seed: int = 0, cases: int = 200, crashes: bool = False
) -> None:
    """Test that gated code commits at most once, against a scripted service with no sockets.

    To test a real client as well, use `check_http` or `check_tcp`.

    Args:
        run: The code under test. It gets a `service`, and calls `service.connect()` and then
            `service.commit()`. Both may raise `ConnectionError`. An async `run` awaits them.
            `service.name` is new in each case. If it used a journal and raised, it is called again.
        seed: Chooses the longer scripts of faults, which follow the single faults.
        cases: The number of scripts to try in all.
        crashes: Also let the worker die inside those calls, after which nothing that it does
            reaches a journal. However `run` ends, it is called again for the same name, and may
            then raise. What a dead worker left running is then recovered, or its lease ended, and
            `run` is called once more. Variables keep their values and `finally` blocks still run,
            so use `check_http` for real kills.

    Raises:
        AssertionError: The service committed twice, or `run` gave up after a first failure to
            connect. The text has the smallest failing history, and the call that replays it.
        TypeError: An argument has the wrong type.
        ValueError: `seed` or `cases` is out of range.

    Example:
        >>> from recovery_evidence import testing
        >>> def pay(service):
        ...     try:
        ...         service.connect()
        ...     except ConnectionError:
        ...         service.connect()
        ...     service.commit()
        >>> testing.check_at_most_once(pay)
    """
    singles = _FAILURES + _DEATHS if crashes else _FAILURES
    with journal_warnings_hidden():
        search(
            "check_at_most_once",
            run,
            partial(_ServiceCase, crashes=crashes),
            singles=singles,
            draw=lambda generator, length: generator.choices(singles, k=length),
            seed=seed,
            cases=cases,
            flags={"crashes": crashes},
        )
