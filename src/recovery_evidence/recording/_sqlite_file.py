"""One connection to a journal's file: opening it safely, sharing it, and surviving forks."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from .._bounds import MAX_LOCK_WAIT_SECONDS
from .._locking import locked
from . import _process
from ._errors import JournalError
from ._sqlite_format import APPLICATION_ID, FORMAT, PAGE_BYTES, SCHEMA
from ._store import REENTERED

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")

_SMALLEST_DATABASE_BYTES = 512
_RETRY_SECONDS = 0.005


class JournalFile:
    """Lends the connection to one call at a time. Faults leave as `JournalError`."""

    def __init__(self, path: str | os.PathLike[str], create: bool) -> None:
        self._db: sqlite3.Connection | None = None
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("path: expected a file; for a journal in memory use MemoryJournal")
        self._path = os.path.realpath(path)
        self._log_path = self._path + "-wal"
        self._create = create
        self._lock = threading.RLock()
        self._busy = False
        self._paused = False
        self._synced: bool | None = None
        self._inodes: tuple[int, int] | None = None
        self._pid = 0
        _process.pause_around_forks(self)
        self.use(lambda db: None)
        self._create = False  # from now on, a missing file is a lost history

    def __del__(self) -> None:
        self._disconnect()

    def error(self, problem: object) -> JournalError:
        return JournalError(f"journal {self._path!r}: {problem}")

    def use(self, work: Callable[[sqlite3.Connection, *_Ts], _T], *arguments: *_Ts) -> _T:
        # Lock and flag are taken inside their `try`, so that Ctrl-C cannot leave them taken.
        try:
            if not self._lock.acquire(True, MAX_LOCK_WAIT_SECONDS):
                raise self.error(f"locked for more than {MAX_LOCK_WAIT_SECONDS} seconds")
            if self._busy:
                raise self.error(REENTERED)
            try:
                self._busy = True
                if self._db is not None and self._pid != os.getpid():
                    raise self.error("it was open during a fork that bypassed Python's fork hooks")
                return work(self._db or self._connect(), *arguments)
            except BaseException:
                if self._db is not None and self._db.in_transaction:
                    self._disconnect()  # rolls back, even where a ROLLBACK statement would fail
                raise
            finally:
                self._busy = False
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self.error(error) from error
        except OSError as error:
            if error.errno is None:  # not the file system's, but a signal handler's timeout
                raise
            raise self.error(error.strerror) from error
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass  # it was never taken

    def prepare_commit(self, db: sqlite3.Connection, *, synced: bool) -> None:
        """Choose how the next write is committed. A synced one makes all before it durable."""
        if synced is not self._synced:
            self._synced = None  # unknown, should this be interrupted
            db.execute("PRAGMA synchronous = FULL" if synced else "PRAGMA synchronous = NORMAL")
            self._synced = synced

    def confirm_commit(self) -> None:
        if self._synced:
            self.check_still_there()

    def check_still_there(self) -> None:
        """A mark in a deleted file protects nobody.

        The log gets deleted if this process loses its locks, which any plain open and close of
        the file does, and another process then takes itself for the last user.
        """
        try:
            intact = self._read_inodes() == self._inodes and os.access(self._log_path, os.F_OK)
        except FileNotFoundError:
            intact = False
        if not intact:
            raise self.error("the file or its log was deleted or replaced while it was open")

    def _read_inodes(self) -> tuple[int, int]:
        # SQLite deletes the log's index with the log. A stat of the log itself would do too,
        # but on Linux it slows the commits that follow.
        return os.stat(self._path).st_ino, os.stat(self._path + "-shm").st_ino

    @locked
    def close(self) -> None:
        if self._busy:
            raise self.error(REENTERED)
        self._disconnect()

    def before_fork(self) -> None:
        # A child inherits SQLite's belief that it holds the file's locks, but not the locks.
        # That would mislead even its new connections, so none may be open across a fork.
        self._paused = self._lock.acquire(timeout=2 * MAX_LOCK_WAIT_SECONDS)
        if self._paused and not self._busy:
            self._disconnect()

    def after_fork(self) -> None:
        if self._paused:
            self._lock.release()

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()

    def _open(self, mode: str) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{Path(self._path).as_uri()}?mode={mode}",
            uri=True,
            timeout=MAX_LOCK_WAIT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )

    def _connect(self) -> sqlite3.Connection:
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
            self._is_blank(db)  # a read, which opens the log
            inodes = self._read_inodes()
            if self._inodes is not None and self._inodes[0] != inodes[0]:
                raise self.error("the file was replaced since this journal was opened")
            self._inodes = inodes
        except BaseException:
            db.close()
            raise
        db.row_factory = sqlite3.Row
        self._pid = os.getpid()
        self._synced = None
        self._db = db
        return db

    def _inspect_without_writing(self) -> None:
        if self._create and not os.path.exists(self._path):
            return
        if 0 < os.stat(self._path).st_size < _SMALLEST_DATABASE_BYTES:
            raise self.error("file is not a database")  # SQLite would overwrite a single byte
        if os.path.exists(self._log_path):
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
