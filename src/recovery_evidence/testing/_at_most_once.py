"""Holds a consumer's whole retry stack to the count of a service that sees the truth."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from typing_extensions import override

from ..recording._for_testing import Worker
from ._calling import Caller
from ._search import Case, search

_CONNECT = "connect() failed"
_BEFORE = "commit() failed before it took effect"
_AFTER = "commit() took effect, then failed"
_FAILURES = (_CONNECT, _BEFORE, _AFTER)

_DIES_CONNECTING = "the worker died in connect()"
_DIES_BEFORE = "the worker died in commit(), before it took effect"
_DIES_AFTER = "commit() took effect, then the worker died"
_DEATHS = (_DIES_CONNECTING, _DIES_BEFORE, _DIES_AFTER)


class _ServiceCase(Case[str]):
    def __init__(self, faults: Sequence[str], caller: Caller, crashes: bool) -> None:
        super().__init__(faults, caller)
        self._crashes = crashes
        # Not from the seed: a replay may share its journal with the run that it replays.
        self._name = f"case-{uuid.uuid4().hex}"
        self._pending = list(faults)
        self._dead: list[Worker] = []
        self._connects = 0
        self._commits = 0

    @override
    def play(self) -> str | None:
        self._deliver()
        law = self._committed_twice() or self._gave_up()
        while self._crashes and law is None and not self.ran_away:
            before = len(self._pending), self._commits
            self.history.append("run was called again")
            self._deliver()
            law = self._committed_twice()
            # A dead worker's attempt refuses every call, which would hide a missing mark.
            if (len(self._pending), self._commits) == before and not self._supervise():
                break
        return law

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

    def _supervise(self) -> bool:
        dead, self._dead = self._dead, []
        ended = [worker for worker in dead if worker.end_its_attempts()]
        if ended:
            self.history.append("the dead worker's attempt was recovered, or its lease ended")
        return bool(ended)

    def _connect(self, worker: Worker) -> None:
        self._connects += 1
        self._meet(worker, _CONNECT, _DIES_CONNECTING)
        self.note("connect() succeeded")

    def _commit(self, worker: Worker) -> None:
        self._meet(worker, _BEFORE, _DIES_BEFORE)
        self._commits += 1
        self._meet(worker, _AFTER, _DIES_AFTER)
        self.note("commit() succeeded")

    def _meet(self, worker: Worker, failure: str, death: str) -> None:
        if worker.is_dead:
            worker.die()
        if self._pending[:1] == [failure]:
            self.note(self._pending.pop(0))
            raise ConnectionError("the connection failed")  # alike for all: it must tell nothing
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
    """Raise `AssertionError` if `run(service)` can commit twice, or gives up on a first connect.

    `run` calls `service.connect()` and then `service.commit()`, which raise `ConnectionError` on
    a script. `service.name` is new in every case. An async `run` awaits both calls.

    With `crashes`, the worker also dies in those calls, and nothing reaches a journal after that.
    However `run` ends, it is called again for the same name, and may then raise. What a dead
    worker left running is then recovered, or its lease ended, and `run` is called once more.
    """
    singles = _FAILURES + _DEATHS if crashes else _FAILURES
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
