"""The journals. They differ only in their store."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import EllipsisType
from typing import Any, Concatenate, ParamSpec, Self, final, overload

from typing_extensions import TypeVar

from .._util.bounds import MAX_NAME_CHARS
from .._util.checks import check_int, check_text, check_type, wrong_type
from .._util.extras import needs_extra
from ._attempt.attempt import Watcher
from ._attempt.plan import check_identity, lease_seconds
from ._attempt.retry_if import ErrorTypes, Hook, make_predicate
from ._core.model import OperationState
from ._once.call import Options
from ._once.converter import Converter
from ._once.decorator import Decorator, DecoratorWithHooks, make_decorator
from ._operation import Operation
from ._snapshot import Snapshot
from ._storage.memory import MemoryStore
from ._storage.protocol import Mode, Store
from ._storage.recorder import Describe, OnChange, Recorder, Source
from ._storage.sqlite.store import SqliteStore

_P = ParamSpec("_P")
_Find = TypeVar("_Find")
_Void = TypeVar("_Void", default=bool)


class Journal:
    """The base class of every journal, which remembers each operation and lets its attempts in.

    Make a `MemoryJournal`, `SqliteJournal`, `PostgresJournal` or `DeferredJournal`. Threads and
    tasks can share one. It works under `with`, which closes it.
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
        """Get a handle on one effect. This reads and writes nothing.

        Args:
            name: What the effect is called, after its business fact, in 1 to 256 characters. The
                same name means the same effect.
            intent: A digest of the effect's content, from `intent_digest`. An attempt with another
                intent than the last one is refused.
            amendable: Lets an attempt bring a new intent if the operation is ready, as for a second
                card after a declined one.

        Returns:
            The handle.

        Raises:
            ValueError: The name is empty or too long, or the intent is no digest.
        """
        check_identity(name, intent)
        check_type("amendable", amendable, bool)
        return Operation(self._source, name, intent, amendable)

    def operations(
        self, state: OperationState | None = None, *, prefix: str = ""
    ) -> Iterator[Operation]:
        """List the operations that the journal knows, in the order of their names.

        Args:
            state: Only those in this state.
            prefix: Only those whose name starts with this text.

        Returns:
            An iterator that reads a batch at a time. Each handle has its operation's intent.

        Raises:
            JournalError: The journal could not be read.

        Example:
            >>> from recovery_evidence.recording import MemoryJournal
            >>> journal = MemoryJournal()
            >>> for name in ("mail-17", "charge-17"):
            ...     with journal.operation(name).attempt():
            ...         pass
            >>> list(journal.operations(prefix="charge-"))
            [<Operation 'charge-17'>]
        """
        if state is not None:
            check_type("state", state, OperationState)
        check_text("prefix", prefix, MAX_NAME_CHARS)
        recorder = self._recorder
        return (Operation(recorder, *each) for each in recorder.scan(state, prefix))

    def retry_if(self, on: ErrorTypes | Hook = Exception) -> Callable[[BaseException], bool]:
        """Make the predicate that tells a retry library whether to try again.

        Args:
            on: Which errors are worth a retry: exception types, or a function of the exception that
                answers a `bool`. It is asked only when a retry would be safe.

        Returns:
            A function of an exception. It answers True only if that exception ended an attempt in
            this journal, the operation is ready, and `on` agrees. For a cancellation it answers
            False.

        Raises:
            TypeError: `on` is neither exception types nor a function.

        Example:
            >>> from recovery_evidence.recording import MemoryJournal, manual
            >>> journal = MemoryJournal()
            >>> may_retry = journal.retry_if(OSError)
            >>> try:
            ...     with journal.operation("charge-17").attempt(manual):
            ...         raise ConnectionRefusedError  # before any mark
            ... except OSError as error:
            ...     may_retry(error)
            True
        """
        return make_predicate(self._source, on)

    @overload
    def once(
        self,
        name: str | Callable[..., str],
        *watchers: Watcher,
        intent: str | Callable[..., str | None] | EllipsisType | None = ...,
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
        intent: str | Callable[..., str | None] | EllipsisType | None = ...,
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
        intent: str | Callable[..., str | None] | EllipsisType | None = ...,
        amendable: bool = False,
        lease: float | timedelta | None = None,
        find: Callable[..., object] | None = None,
        void: Callable[..., object] | None = None,
        converter: Converter | None = None,
    ) -> Any:
        """Make a decorator that runs a function at most once for each name, and stores its result.

        A return completes the operation, and each later call with that name gives the stored
        result. To fail, raise. The function runs again only if its failure came before any effect,
        or if the hooks show that the effect never happened. The decorator itself never retries and
        never waits.

        It takes functions and methods, sync or async. An object with an async `__call__` is async,
        and so is a function that is marked as a coroutine function. The work has to be over at the
        return. A generator, a coroutine or a `contextlib` manager that was not entered is a
        `TypeError`. So is any other manager, iterator or future that cannot be stored, if the
        attempt has no mark.

        The return annotation says how the result is stored, in at most 262,144 characters:

        - `None`: nothing is stored, and every call returns None.
        - `str`: the text itself.
        - `Any`, or no annotation: JSON, for a value that is made of JSON's types. A `partial` and
          an object with a sync `__call__` count as having no annotation.
        - Numbers, `bool`, `bytes`, `Decimal`, `UUID`, `Path`, `date`, `datetime`, `timedelta`, and
          an `Enum` or a `Literal` of text or numbers: JSON. A `datetime` keeps its offset, but not
          its zone.
        - A dataclass, an attrs class, a `TypedDict`, a `NamedTuple` or a model of pydantic 2.11 or
          newer: JSON, field by field. A model's private attributes are left out, and after a replay
          all its fields count as set. A replay makes the value anew, so its class must not read
          the clock.
        - Lists, tuples, sets, deques, dicts and unions of these: JSON. If a union's members look
          alike, the receipt names the class, and fits only while the class has that name.

        Args:
            name: The operation's name, as a template such as `"charge-{order.id}"` or as a function
                of the call's arguments. Changing it makes finished work run again.
            *watchers: What marks the function's effects, such as `watched_clients`. Without one,
                every failure quarantines.
            intent: The call's content, as a template such as `"{order.total} {card}"`, or as a
                function of the arguments that gives an `intent_digest`. A call with a known name
                and another intent is refused. Include every argument that `find` or `void` depends
                on. None says that the name alone identifies the work. If you give neither, the
                name's template has to mention each parameter in which a call passes data: text,
                bytes, a number, a date or time, a `UUID`, a path, an `Enum`, a container, or a
                dataclass, attrs, msgspec or pydantic value other than `self`.
            amendable: Lets a call bring a new intent if the operation is ready, as for a second
                card after a declined one.
            lease: Seconds, or a `timedelta`, after which another call may end this one's attempt.
                It is your promise that stopping the function before its first mark leaves nothing
                behind. Without a lease, a dead worker's attempt stays running.
            find: Asks the outside system about a quarantine, or about a completed operation without
                a usable result. It takes the `Snapshot` and then the function's parameters, and
                answers `Found(result)` or None. Answer `Found` only for what has committed, and not
                for a pending request. It may be async if the function is.
            void: Cancels the snapshot's reference before `find` is asked, and gets the same
                arguments. True is your promise that this reference will never commit from now on,
                and that `find` sees every commit. Only then does None from `find` free the
                operation.
            converter: A cattrs converter, for a result whose type cannot be stored without one. It
                replaces the built-in one. What it reads back has to be the same as the result.

        Returns:
            The decorator, which keeps the function's signature.

        Raises:
            TypeError: When decorating, for a bad template, a template that another function of this
                journal has, or a result type that cannot be stored. On a call, before anything
                runs, for data that the name leaves out, a hook that cannot take the arguments, a
                field whose type a template refuses, or a name that another function has completed
                in this process. A sync function and an async one may share names, and so may the
                functions under one decorator object.
            ValueError: On a call, before anything runs, if a field is empty or could give two calls
                the same name.
            AttemptRefusedError: On a call, if the operation is running, quarantined or withdrawn,
                has another intent, or is completed without a usable result. The subclass says
                which.
            JournalError: On a call, if the journal could not be read or written.

        Example:
            >>> from recovery_evidence.recording import MemoryJournal
            >>> journal = MemoryJournal()
            >>> @journal.once("charge-{order}", intent="{cents}")
            ... def charge(order: int, cents: int) -> str:
            ...     print("charging")
            ...     return "ch_1"
            >>> charge(17, 500)
            charging
            'ch_1'
            >>> charge(17, 500)
            'ch_1'
        """
        check_type("amendable", amendable, bool)
        seconds = lease_seconds(lease)
        options = Options(
            self._source, name, intent, amendable, watchers, seconds, find, void, converter
        )
        return DecoratorWithHooks(make_decorator(options))

    def counts(self) -> dict[OperationState, int]:
        """Count the operations.

        Returns:
            The number in each state, zeros included.

        Raises:
            JournalError: The journal could not be read.
        """
        return self._recorder.counts()

    def prune(self, older_than: timedelta, *, forget: bool = False) -> int:
        """Drop the history and the receipt of old completed operations. Their names stay completed.

        Args:
            older_than: How long ago an operation must have last changed.
            forget: Drops the names too. It is your promise that none of them comes again, since
                each one would run anew. That holds for every kind of name in the journal.

        Returns:
            The number of operations that were pruned.

        Raises:
            ValueError: `older_than` is negative.
            JournalError: The journal could not be read or written.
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

        Every operation that is neither completed nor withdrawn is quarantined. Unknown names are
        refused until `release`, since the backup may have lost them.

        Raises:
            JournalError: The journal could not be written. Call it again, as it takes no other step
                until this one has finished.
        """
        self._recorder.restore()

    def release(self) -> None:
        """Accept unknown names again after `restored`. Each quarantine stays until it is resolved.

        It is your promise that work which the backup lost will not be sent again.

        Raises:
            JournalError: The journal could not be written.
        """
        self._recorder.release()


@final
class MemoryJournal(Journal):
    """A journal for one process, such as a test. Its records end with that process.

    Args:
        keep: How many completed or ready operations it remembers at most. Without it, nothing is
            forgotten. With it, a forgotten name can run again.
        describe: Turns an exception into the message to store in evidence, or None. Without it no
            message is stored, since messages can hold secrets.
        on_change: Called as `on_change(event, snapshot)` after each stored step, in the thread that
            stored it and outside any lock. Its errors are logged.

    Raises:
        ValueError: `keep` is less than 1.
    """

    def __init__(
        self,
        keep: int | None = None,
        *,
        describe: Describe | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        if keep is not None:
            check_int("keep", keep, 1, sys.maxsize)
        super().__init__(lambda: MemoryStore(keep), describe, on_change)


@final
class SqliteJournal(DurableJournal):
    """A journal in one file, for the threads and processes of one machine.

    It keeps its marks through kills and power loss. The file must be on a local disk.

    Args:
        path: The file.
        create: Whether to create the journal if there is none. In production pass False, since a
            wrong path would otherwise give an empty journal in which all work runs again.
        describe: Turns an exception into the message to store in evidence, or None. Without it no
            message is stored, since messages can hold secrets.
        on_change: Called as `on_change(event, snapshot)` after each stored step, in the thread that
            stored it and outside any lock. Its errors are logged.

    Raises:
        JournalError: The file cannot be opened, or is no journal that this release can read.

    Example:
        >>> from recovery_evidence.recording import SqliteJournal
        >>> with SqliteJournal("payments.db") as journal:
        ...     journal.operation("charge-17").state
        <OperationState.READY: 'ready'>
    """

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


DEFAULT_SCHEMA = "recovery_evidence"

# A mistyped URL, or libpq's `key=value` form, would otherwise become the name of a new, empty file,
# password and all. One slash is matched too, since a `Path` turns a URL's two slashes into one.
_MEANT_FOR_A_SERVER = re.compile(
    r"://|^postgres(ql)?:/|^\s*[a-z_]+\s*=[^/.]*$"
    r"|(^|\s)(host|hostaddr|port|dbname|user|password|passfile|service|sslmode|options)\s*="
)


@final
class PostgresJournal(DurableJournal):
    """A journal in one schema of a PostgreSQL database, for workers on many machines.

    Making one connects to the server and checks the journal there. Threads and tasks can share it,
    and a forked child opens connections of its own. It cannot be pickled. It needs the `postgres`
    extra.

    Leases run on the server's clock. A call gives up with `JournalError` after 10 seconds, not
    counting the look-up of the host's name. Each mark waits for a synchronous standby, and under
    `synchronous_commit = remote_apply` so does each claim. While that standby is away no effect
    starts, and each failed call leaves a connection waiting on the server.

    Args:
        url: `postgresql://user:password@host:port/database`, with any of libpq's options. If it
            names several hosts, the journal uses the one that takes writes. Percent-encode any of
            `@/?%` in the password.
        schema: The schema that holds the journal's three tables, and no others.
        create: Whether to create the journal if it is missing. Pass `False` in production, so that
            a lost journal is an error and does not look like a new one.
        trust_failover: By default, the journal takes no step after a failover until you call
            `restored`, because the new primary may lack marks. `True` turns that check off. It is
            your promise that any server which can become the primary has every synced commit.
        prepare: Whether to use prepared statements. Pass `False` behind a pooler that lacks them.
        connections: The most connections that one process opens, from 1 to 256. They are opened as
            they are needed, and calls wait in order for the next free one. Behind a pooler in
            session mode, those of all processes must fit in its pool.
        describe: Turns an exception into the message to store. By default, no message is stored.
        on_change: Called as `on_change(event, snapshot)` after each step that this process stores.

    Raises:
        JournalError: The server cannot be reached, or the schema holds no usable journal.
        ValueError: The URL, the schema's name or `connections` is not valid.
        TypeError: Another argument has the wrong type.
        ModuleNotFoundError: The `postgres` extra is not installed.
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str = DEFAULT_SCHEMA,
        create: bool = True,
        trust_failover: bool = False,
        prepare: bool = True,
        connections: int = 8,
        describe: Describe | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        check_type("create", create, bool)
        check_type("trust_failover", trust_failover, bool)
        check_type("prepare", prepare, bool)
        with needs_extra("postgres"):
            from ._storage.postgres.store import PostgresStore
        super().__init__(
            lambda: PostgresStore(
                url, schema, create, trust_failover, prepare, connections=connections
            ),
            describe,
            on_change,
        )


def open_journal(
    location: str | os.PathLike[str], **options: Any
) -> SqliteJournal | PostgresJournal:
    """Open the journal that a setting names, whether it is a file or a server.

    Args:
        location: A URL that starts with `postgresql://` or `postgres://`, or a file's path.
        **options: Passed on to the journal's class. Both classes take `create`, `describe` and
            `on_change`.

    Returns:
        A `PostgresJournal` for a URL, and a `SqliteJournal` for a path.

    Raises:
        JournalError: The journal cannot be opened.
        ValueError: The location seems meant for a server but is no such URL, as with
            `postgresql+psycopg://` or `dbname=shop`. No file of that name is made.
        TypeError: The location is neither text nor a path, or the class does not take an option.

    Example:
        >>> import pathlib, tempfile
        >>> from recovery_evidence.recording import open_journal
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with open_journal(pathlib.Path(folder, "payments.db")) as journal:
        ...         type(journal).__name__
        'SqliteJournal'
    """
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        wrong_type("location", text, "a path or a URL")
    if is_url(text):
        return PostgresJournal(text, **options)
    return SqliteJournal(location, **options)


def open_to_fill(location: str, create: bool, **options: Any) -> DurableJournal:
    """Open the target of a copy. If it has to be created, it takes no step until it is filled."""
    if not is_url(location):
        return DurableJournal(lambda: SqliteStore(location, create, Mode.FILLING), None, None)
    with needs_extra("postgres"):
        from ._storage.postgres.store import PostgresStore
    options |= {"create": create, "first_mode": Mode.FILLING}
    return DurableJournal(lambda: PostgresStore(location, **options), None, None)


def is_url(location: str) -> bool:
    """False for a file's path. What is neither is a `ValueError`."""
    if location.startswith(("postgresql://", "postgres://")):
        return True
    if _MEANT_FOR_A_SERVER.search(location):
        raise ValueError(
            "location: expected a file's path, or a URL that starts with postgresql://"
        )
    return False
