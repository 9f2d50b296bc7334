"""One connection to a journal's file: opening it safely, sharing it, and surviving forks."""

import os
import sqlite3
import threading
import time
from pathlib import Path
from types import TracebackType

from .._bounds import MAX_LOCK_WAIT_SECONDS
from . import _process
from ._errors import JournalError
from ._sqlite_format import APPLICATION_ID, FORMAT, PAGE_BYTES, SCHEMA

_SMALLEST_DATABASE_BYTES = 512
_RETRY_SECONDS = 0.005


class JournalFile:
    """`with file as db` lends the connection to one thread. Faults leave as `JournalError`."""

    def __init__(self, path: str | os.PathLike[str], create: bool) -> None:
        self._db: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._paused = False
        self._synced: bool | None = None
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("path: expected a file; for a journal in memory use MemoryJournal")
        self._path = os.path.realpath(path)
        self._create = create
        self._identity: tuple[int, int] | None = None
        _process.pause_around_forks(self)
        with self:
            self._create = False  # from now on, a missing file is a lost history

    def __del__(self) -> None:
        self._disconnect()

    def error(self, problem: object) -> JournalError:
        return JournalError(f"journal {self._path!r}: {problem}")

    def __enter__(self) -> sqlite3.Connection:
        if not self._lock.acquire(True, MAX_LOCK_WAIT_SECONDS):
            raise self.error(f"locked for more than {MAX_LOCK_WAIT_SECONDS} seconds")
        try:
            if self._db is None:
                self._connect()
            elif self._pid != os.getpid():
                raise self.error("it was open during a fork that bypassed Python's fork hooks")
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        assert self._db is not None
        return self._db

    def __exit__(
        self, cls: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self._lock.release()
            return
        try:
            if self._db is not None and self._db.in_transaction:
                self._disconnect()  # rolls back, even where a ROLLBACK statement would fail
        finally:
            self._lock.release()
        if isinstance(error, sqlite3.Error):
            raise self.error(error) from error
        if isinstance(error, OSError):
            raise self.error(error.strerror) from error

    def prepare_commit(self, db: sqlite3.Connection, *, synced: bool) -> None:
        """Choose how the next write is committed. A synced one makes all before it durable."""
        if synced:
            self._check_identity()  # a mark in a deleted file would protect nobody
        if synced is not self._synced:
            self._synced = None  # unknown, should this be interrupted
            db.execute("PRAGMA synchronous = FULL" if synced else "PRAGMA synchronous = NORMAL")
            self._synced = synced

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def before_fork(self) -> None:
        # A child inherits SQLite's belief that it holds the file's locks, but not the locks.
        # That would mislead even its new connections, so none may be open across a fork.
        self._paused = self._lock.acquire(timeout=2 * MAX_LOCK_WAIT_SECONDS)
        if self._paused:
            self._disconnect()

    def after_fork(self) -> None:
        if self._paused:
            self._lock.release()

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()

    def _check_identity(self) -> None:
        status = os.stat(self._path)
        identity = status.st_dev, status.st_ino
        if self._identity not in (None, identity):
            raise self.error("the file was replaced since this journal was opened")
        self._identity = identity

    def _open(self, mode: str) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{Path(self._path).as_uri()}?mode={mode}",
            uri=True,
            timeout=MAX_LOCK_WAIT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )

    def _connect(self) -> None:
        self._inspect_without_writing()
        db = self._open("rwc" if self._create else "rw")
        try:
            db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
            if self._is_blank(db):
                db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                db.execute("BEGIN IMMEDIATE")
                if self._is_blank(db):  # another process may have got there first
                    for statement in SCHEMA:
                        db.execute(statement)
                db.execute("COMMIT")
            self._use_wal(db)
            self._check_identity()
        except BaseException:
            db.close()
            raise
        db.row_factory = sqlite3.Row
        self._pid = os.getpid()
        self._synced = None
        self._db = db

    def _inspect_without_writing(self) -> None:
        if self._create and not os.path.exists(self._path):
            return
        if 0 < os.stat(self._path).st_size < _SMALLEST_DATABASE_BYTES:
            raise self.error("file is not a database")  # SQLite would overwrite a single byte
        if os.path.exists(self._path + "-wal"):
            # Closing a writable connection would fold that log into someone else's database.
            db = self._open("ro")
            try:
                self._is_blank(db)
            finally:
                db.close()

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        """True if there is a journal to create, False if there is one to use. Else it raises."""
        ((application, version, tables),) = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchall()
        if self._create and not (application or version or tables):
            return True
        if application != APPLICATION_ID:
            raise self.error("this is not a recovery-evidence journal")
        if version != FORMAT:
            raise self.error(f"it has format {version}, and this release reads format {FORMAT}")
        return False

    def _use_wal(self, db: sqlite3.Connection) -> None:
        # SQLite does not wait for a lock while it changes the mode.
        deadline = time.monotonic() + MAX_LOCK_WAIT_SECONDS
        while True:
            try:
                if db.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
                    raise self.error("this file system does not support SQLite's WAL mode")
                return
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorname.startswith("SQLITE_BUSY")
                if not busy or time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_SECONDS)
