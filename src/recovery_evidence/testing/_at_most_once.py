"""Holds a consumer's whole retry stack to the count of a service that sees the truth."""

import uuid
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from typing_extensions import override

from ._search import Case, Ending, search

_CONNECT = "connect() failed"
_BEFORE = "commit() failed before it took effect"
_AFTER = "commit() took effect, then failed"
_FAULTS = (_CONNECT, _BEFORE, _AFTER)


class _ServiceCase(Case[str]):
    def __init__(self, faults: Sequence[str], is_async: bool) -> None:
        super().__init__(faults, is_async)
        self._pending = list(faults)
        self._connects = 0
        self._commits = 0

    @override
    def argument(self) -> object:
        # Not from the seed: a replay may share its journal with the run that it replays.
        name = f"case-{uuid.uuid4().hex}"
        return SimpleNamespace(
            name=name, connect=self.expose(self._connect), commit=self.expose(self._commit)
        )

    def _connect(self) -> None:
        self._connects += 1
        self._fail_if_next(_CONNECT)
        self.note("connect() succeeded")

    def _commit(self) -> None:
        self._fail_if_next(_BEFORE)
        self._commits += 1
        self._fail_if_next(_AFTER)
        self.note("commit() succeeded")

    def _fail_if_next(self, fault: str) -> None:
        if self._pending[:1] == [fault]:
            self.note(self._pending.pop(0))
            raise ConnectionError("the connection failed")  # alike for all: it must tell nothing

    @override
    def broken_law(self, ending: Ending) -> str | None:
        if self._commits > 1:
            return f"the service committed {self._commits} times"
        if self.history[:1] == [_CONNECT] and self._connects < 2:
            return "a first failed connect was not retried"
        if list(self.faults) in ([], [_CONNECT]) and not self._commits:
            return "nothing was committed, though commit() would have worked"
        return None


def check_at_most_once(run: Callable[[Any], object], *, seed: int = 0, cases: int = 200) -> None:
    """Raise `AssertionError` if `run(service)` can commit twice, or gives up on a first connect.

    `run` calls `service.connect()` and then `service.commit()`, which raise `ConnectionError` on
    a script. `service.name` is new in every case. An async `run` awaits both calls.
    """
    search(
        "check_at_most_once",
        run,
        _ServiceCase,
        singles=_FAULTS,
        draw=lambda generator, length: generator.choices(_FAULTS, k=length),
        seed=seed,
        cases=cases,
    )
