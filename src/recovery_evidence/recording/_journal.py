"""The two journals. They differ only in their store."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar, final

from .._bounds import MAX_NAME_CHARS
from .._checks import check_int, check_intent, check_text, check_type, wrong_type
from ._memory import MemoryStore
from ._model import OperationState
from ._operation import Operation
from ._predicate import ErrorTypes, Hook, make_predicate
from ._raised import Describe
from ._sqlite import SqliteStore
from ._store import Store, log_change

_S = TypeVar("_S", bound=Store)


class _Journal(Generic[_S]):
    _store: _S

    def __init__(self, describe: Describe | None) -> None:
        if describe is not None and not callable(describe):
            wrong_type("describe", describe, "a function")
        self._describe = describe

    def operation(self, name: str, *, intent: str | None = None) -> Operation:
        """A handle on one effect's history. Making one reads and writes nothing."""
        check_text("name", name, MAX_NAME_CHARS, 1)
        if intent is not None:
            check_intent(intent)
        return Operation(self._store, self._describe, name, intent)

    def operations(self, state: OperationState | None = None) -> Iterator[Operation]:
        """Lazily yield the known operations, or those in one state, in order of name."""
        if state is not None:
            check_type("state", state, OperationState)
        return (
            Operation(self._store, self._describe, name, intent)
            for name, intent in self._store.scan(state)
        )

    def retry_if(self, on: ErrorTypes | Hook = Exception) -> Callable[[BaseException], bool]:
        """A predicate: did this exception leave its operation ready, and does `on` agree?

        `on` is exception types, or a hook that is asked only when a retry would be safe.
        """
        return make_predicate(self._store, self._describe, on)


@final
class MemoryJournal(_Journal[MemoryStore]):
    """Serves one process. It remembers the last `keep` completed or ready operations.

    A forgotten name can run again. Running, quarantined and withdrawn ones are never forgotten.
    """

    def __init__(self, keep: int = 100_000, *, describe: Describe | None = None) -> None:
        super().__init__(describe)
        check_int("keep", keep, 1, sys.maxsize)
        self._store = MemoryStore(keep)


@final
class SqliteJournal(_Journal[SqliteStore]):
    """Serves the threads and processes of one machine, through kills and power loss."""

    def __init__(
        self, path: str | os.PathLike[str], *, create: bool = True, describe: Describe | None = None
    ) -> None:
        super().__init__(describe)
        check_type("create", create, bool)
        self._store = SqliteStore(path, create)

    def restored(self) -> None:
        """Say that the file came back from a snapshot, and may lack marks and whole operations.

        Every unfinished operation is quarantined, and unknown names are refused until `release`.
        """
        for change in self._store.restore():
            log_change(*change)

    def release(self) -> None:
        """Accept unknown names again. Quarantines stay until each is resolved."""
        self._store.release()

    def close(self) -> None:
        """Let go of the file. A later use opens it again."""
        self._store.close()
