"""The journal that needs an extra, and the choice of a journal by its location."""

import os
import re
from typing import Any, final

from .._checks import check_type, wrong_type
from .._extras import needs_extra
from ._journal import DurableJournal, SqliteJournal
from ._recorder import Describe, OnChange
from ._stores.protocol import Mode
from ._stores.sqlite.store import SqliteStore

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
            from ._stores.postgres.store import PostgresStore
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
        from ._stores.postgres.store import PostgresStore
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
