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

# Each of these would otherwise become the name of a new, empty file, password and all. A `Path`
# turns a URL's two slashes into one.
_MEANT_FOR_A_SERVER = re.compile(
    r"://|^postgres(ql)?:/|^\s*[a-z_]+\s*=[^/.]*$"
    r"|(^|\s)(host|hostaddr|port|dbname|user|password|passfile|service|sslmode|options)\s*="
)


@final
class PostgresJournal(DurableJournal):
    """Serves the workers of many machines, from one schema of a PostgreSQL database.

    After a failover it takes no step until `restored`, unless `trust_failover` promises that
    replication is synchronous. `prepare=False` is for poolers without prepared statements.
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str = DEFAULT_SCHEMA,
        create: bool = True,
        trust_failover: bool = False,
        prepare: bool = True,
        describe: Describe | None = None,
        on_change: OnChange | None = None,
    ) -> None:
        check_type("create", create, bool)
        check_type("trust_failover", trust_failover, bool)
        check_type("prepare", prepare, bool)
        with needs_extra("postgres"):
            from ._stores.postgres.store import PostgresStore
        super().__init__(
            lambda: PostgresStore(url, schema, create, trust_failover, prepare), describe, on_change
        )


def open_journal(
    location: str | os.PathLike[str], **options: Any
) -> SqliteJournal | PostgresJournal:
    """A `PostgresJournal` for a postgresql:// or postgres:// URL, and otherwise a `SqliteJournal`.

    The options are those of that class.
    """
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        wrong_type("location", text, "a path or a URL")
    if is_url(text):
        return PostgresJournal(text, **options)
    return SqliteJournal(location, **options)


def open_to_fill(location: str, create: bool, **options: Any) -> DurableJournal:
    """The target of a move. A new one is shut from its first moment."""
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
