"""The journals. They differ only in their store."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, Self, final, overload

from typing_extensions import TypeVar

from .._bounds import MAX_NAME_CHARS
from .._checks import check_int, check_text, check_type, wrong_type
from ._core.model import OperationState
from ._live.attempt import Watcher
from ._live.plan import check_identity, lease_seconds
from ._live.predicate import ErrorTypes, Hook, make_predicate
from ._once.call import Options
from ._once.decorator import make_decorator
from ._once.results import Converter
from ._once.signatures import Decorator, DecoratorWithHooks
from ._operation import Operation
from ._recorder import Describe, OnChange, Recorder, Source
from ._snapshot import Snapshot
from ._stores.memory import MemoryStore
from ._stores.protocol import Store
from ._stores.sqlite.store import SqliteStore

_P = ParamSpec("_P")
_Find = TypeVar("_Find")
_Void = TypeVar("_Void", default=bool)


class Journal:
    """The base class of every journal. It works under `with`, which closes it.

    `describe` turns an exception into the message to store. `on_change(event, snapshot)` is called
    after each stored step, outside any lock, in the thread that stored it.
    """

    def __init__(
        self, open_store: Callable[[], Store], describe: Describe | None, on_change: OnChange | None
    ) -> None:
        for field, hook in (("describe", describe), ("on_change", on_change)):
            if hook is not None and not callable(hook):
                wrong_type(field, hook, "a function")
        if inspect.iscoroutinefunction(on_change):
            raise TypeError("on_change: expected a plain function, since nothing would await it")
        self._source: Source = Recorder(open_store(), describe, on_change)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of release 0.2 call the source `_recorder`.
        self._source = state.get("_source") or state["_recorder"]

    @property
    def _recorder(self) -> Recorder:
        return self._source.current()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._recorder.location!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of files, connections and threads. A later use opens them again."""
        self._recorder.close()

    def operation(
        self, name: str, *, intent: str | None = None, amendable: bool = False
    ) -> Operation:
        """A handle on one effect's history. Making one reads and writes nothing."""
        check_identity(name, intent)
        check_type("amendable", amendable, bool)
        return Operation(self._source, name, intent, amendable)

    def operations(
        self, state: OperationState | None = None, *, prefix: str = ""
    ) -> Iterator[Operation]:
        """Lazily yield the known operations, or those in one state, in order of name."""
        if state is not None:
            check_type("state", state, OperationState)
        check_text("prefix", prefix, MAX_NAME_CHARS)
        recorder = self._recorder
        return (Operation(recorder, *each) for each in recorder.scan(state, prefix))

    def retry_if(self, on: ErrorTypes | Hook = Exception) -> Callable[[BaseException], bool]:
        """A predicate: did this exception leave its operation ready, and does `on` agree?

        `on` is exception types, or a hook that is asked only when a retry would be safe.
        """
        return make_predicate(self._source, on)

    @overload
    def once(
        self,
        name: str | Callable[..., str],
        *watchers: Watcher,
        intent: str | Callable[..., str | None] | None = None,
        amendable: bool = False,
        lease: float | timedelta | None = None,
        find: None = None,
        void: None = None,
        converter: Converter | None = None,
    ) -> Decorator: ...
    @overload
    def once(
        self,
        name: str | Callable[..., str],
        *watchers: Watcher,
        intent: str | Callable[..., str | None] | None = None,
        amendable: bool = False,
        lease: float | timedelta | None = None,
        find: Callable[Concatenate[Snapshot, _P], _Find],
        void: Callable[Concatenate[Snapshot, _P], _Void] | None = None,
        converter: Converter | None = None,
    ) -> DecoratorWithHooks[_P, _Find, _Void]: ...
    def once(
        self,
        name: str | Callable[..., str],
        *watchers: Watcher,
        intent: str | Callable[..., str | None] | None = None,
        amendable: bool = False,
        lease: float | timedelta | None = None,
        find: Callable[..., object] | None = None,
        void: Callable[..., object] | None = None,
        converter: Converter | None = None,
    ) -> Any:
        """Gate a function, sync or async. A later call with the same name gives the stored result.

        `name` and `intent` are functions of the call's arguments. `find` and `void` are as for
        `Operation.reconcile`, and get those arguments after the snapshot. A return completes the
        operation. It never retries and never waits.
        """
        check_type("amendable", amendable, bool)
        seconds = lease_seconds(lease)
        options = Options(self._source, name, intent, amendable, watchers, seconds, find, void)
        return DecoratorWithHooks(make_decorator(options, converter))

    def counts(self) -> dict[OperationState, int]:
        """The number of operations in each state."""
        return self._recorder.counts()

    def prune(self, older_than: timedelta, *, forget: bool = False) -> int:
        """Drop the history and receipt of operations that completed before then, and count them.

        Their names stay completed, unless `forget` promises that they never come again.
        """
        if not isinstance(older_than, timedelta):
            wrong_type("older_than", older_than, "a timedelta")
        if older_than < timedelta(0):
            raise ValueError("older_than: expected a timedelta that is not negative")
        check_type("forget", forget, bool)
        return self._recorder.prune(older_than.total_seconds(), forget)


class DurableJournal(Journal):
    """A journal that outlives its process, and so can come back from a backup."""

    def restored(self) -> None:
        """Say that the journal came back from a backup, and may lack marks and whole operations.

        Every unfinished operation is quarantined, and unknown names are refused until `release`.
        """
        self._recorder.restore()

    def release(self) -> None:
        """Accept unknown names again. Quarantines stay until each is resolved."""
        self._recorder.release()


@final
class MemoryJournal(Journal):
    """Serves one process. It remembers the last `keep` completed or ready operations.

    A forgotten name can run again. Running, quarantined and withdrawn ones are never forgotten.
    """

    def __init__(
        self,
        keep: int = 100_000,
        *,
        describe: Describe | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        check_int("keep", keep, 1, sys.maxsize)
        super().__init__(lambda: MemoryStore(keep), describe, on_change)


@final
class SqliteJournal(DurableJournal):
    """Serves the threads and processes of one machine, through kills and power loss."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        describe: Describe | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        check_type("create", create, bool)
        super().__init__(lambda: SqliteStore(path, create), describe, on_change)
