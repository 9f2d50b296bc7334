"""One connection to a journal's file: opening it safely, sharing it, and surviving forks."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from ...._util.bounds import MAX_LOCK_WAIT_SECONDS, MAX_LOG_BYTES
from ...._util.locking import locked, locked_within
from ... import _process
from ..._errors import JournalError
from ..protocol import REENTERED, Mode
from .format import APPLICATION_ID, FORMAT, PAGE_BYTES, SCHEMA, SET_MODE, upgrade_from

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")

_SMALLEST_DATABASE_BYTES = 512
_RETRY_SECONDS = 0.005
_COMMITS_PER_LOG_CHECK = 32
_CHECKPOINT_PATIENCE_SECONDS = 0.05

# Closing a file drops every lock that the process has on it, SQLite's too. So no thread may connect
# while another has the new file open.
_creating = threading.RLock()


class JournalFile:
    """Lends the connection to one call at a time, and turns its errors into `JournalError`."""

    def __init__(self, path: str | os.PathLike[str], create: bool, first_mode: Mode) -> None:
        self._db: sqlite3.Connection | None = None
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("path: expected a file; for a journal in memory use MemoryJournal")
        self.path = os.path.realpath(path)
        self._log_path = self.path + "-wal"
        self._create = create
        self._first_mode = first_mode
        self._lock = threading.RLock()
        self._busy = False
        self._paused = False
        self._synced: bool | None = None
        self._inodes: tuple[int, int] | None = None
        self._pid = 0
        self._commits = 0
        self.is_upgraded = False
        _process.pause_around_forks(self)
        self.use(lambda db: None)
        self._create = False  # if the file goes missing later, an empty one must not replace it

    def __del__(self) -> None:
        self._disconnect()

    def error(self, problem: object) -> JournalError:
        return JournalError(f"journal {self.path!r}: {problem}")

    def use(self, work: Callable[[sqlite3.Connection, *_Ts], _T], *arguments: *_Ts) -> _T:
        try:
            return locked_within(
                self._lock, MAX_LOCK_WAIT_SECONDS, self._too_busy, self._lend, work, arguments
            )
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self.error(self._explain(error)) from error
        except OSError as error:
            if error.errno is None:  # a signal handler's TimeoutError, which is not ours to wrap
                raise
            raise self.error(error.strerror) from error

    def _too_busy(self) -> JournalError:
        return self.error(f"locked for more than {MAX_LOCK_WAIT_SECONDS} seconds")

    def _lend(self, work: Callable[[sqlite3.Connection, *_Ts], _T], arguments: tuple[*_Ts]) -> _T:
        if self._busy:
            raise self.error(REENTERED)
        try:
            self._busy = True  # inside the `try`, so that no exception can leave it set
            if self._db is not None and self._pid != os.getpid():
                raise self.error("it was open during a fork that bypassed Python's fork hooks")
            return work(self._db or self._connect(), *arguments)
        except BaseException:
            if self._db is not None and self._db.in_transaction:
                self._disconnect()  # rolls back, even where a ROLLBACK statement would fail
            raise
        finally:
            self._busy = False

    def _explain(self, error: Exception) -> object:
        folder = os.path.dirname(self.path)
        if self._db is None and os.path.isfile(self.path) and not os.access(folder, os.W_OK):
            return (
                f"{error}; its folder is read-only, and SQLite keeps a log there even to read: "
                "copy the whole folder to a place that can be written"
            )
        return error

    def upgrade(self, db: sqlite3.Connection) -> None:
        """Bring the file to this release's format, as a part of the open transaction."""
        if self.is_upgraded:
            return
        if (found := self._format(db)) == FORMAT:
            self.is_upgraded = True
        else:
            assert found is not None
            # This transaction may yet roll back, so the flag is left for the next write to set.
            for statement in upgrade_from(found):
                db.execute(statement)

    def prepare_commit(self, db: sqlite3.Connection, *, synced: bool) -> None:
        """Choose how the next write is committed. A synced one makes all before it durable."""
        if synced is not self._synced:
            self._synced = None  # if the next line is interrupted, the setting is unknown
            db.execute("PRAGMA synchronous = FULL" if synced else "PRAGMA synchronous = NORMAL")
            self._synced = synced

    def finish_commit(self, db: sqlite3.Connection, *, large: bool = False) -> None:
        if self._synced:
            self.check_still_there()
        # The log's size is also checked at the first commit, or a short-lived worker never would.
        due, self._commits = self._commits % _COMMITS_PER_LOG_CHECK == 0, self._commits + 1
        if (due or large) and os.path.getsize(self._log_path) > MAX_LOG_BYTES:
            self._checkpoint(db)

    def _checkpoint(self, db: sqlite3.Connection) -> None:
        """Fold the log into the file, while a second connection keeps every writer out.

        In most SQLite versions before 3.51.3, a checkpoint that overlaps a commit can lose
        committed writes. SQLite's own checkpoints take no such care, so they are turned off.
        """
        # The step is stored by now. If this fails or has to wait, a later commit tries again.
        with suppress(sqlite3.OperationalError):
            with closing(self._open("rw", _CHECKPOINT_PATIENCE_SECONDS)) as write_lock:
                write_lock.execute("BEGIN IMMEDIATE")
                db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def check_still_there(self) -> None:
        """Raise if the file or its log was deleted, since other workers would not see our marks.

        The log can vanish by accident. If this process opens and closes the file outside SQLite,
        it loses its locks. Another process then believes itself the last user, and deletes the log.
        """
        try:
            intact = self._read_inodes() == self._inodes and os.access(self._log_path, os.F_OK)
        except FileNotFoundError:
            intact = False
        if not intact:
            raise self.error("the file or its log was deleted or replaced while it was open")

    def _read_inodes(self) -> tuple[int, int]:
        # The log's index stands in for the log, since SQLite deletes them together. On Linux, a
        # stat of the log itself would slow the commits that follow.
        return os.stat(self.path).st_ino, os.stat(self.path + "-shm").st_ino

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

    def _open(self, mode: str, patience_seconds: float) -> sqlite3.Connection:
        return sqlite3.connect(
            f"{Path(self.path).as_uri()}?mode={mode}",
            uri=True,
            timeout=patience_seconds,
            isolation_level=None,
            check_same_thread=False,
        )

    def _connect(self) -> sqlite3.Connection:
        with _creating:
            if self._create:
                self._create_for_its_owner()
        self._inspect_without_writing()
        db = self._open("rw", MAX_LOCK_WAIT_SECONDS)
        try:
            db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
            db.execute("PRAGMA wal_autocheckpoint = 0")
            db.execute(f"PRAGMA journal_size_limit = {MAX_LOG_BYTES}")  # a long log shrinks again
            if self._format(db) is None:
                db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                db.execute("BEGIN IMMEDIATE")
                if self._format(db) is None:  # another process may have got there first
                    for statement in SCHEMA:
                        db.execute(statement)
                    db.execute(SET_MODE, (self._first_mode.value,))
                db.execute("COMMIT")
            self._use_wal(db)
            self.is_upgraded = self._format(db) == FORMAT  # this read also opens the log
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

    def _create_for_its_owner(self) -> None:
        """Receipts are no business of other users. SQLite gives its logs the file's permissions."""
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))

    def _inspect_without_writing(self) -> None:
        if 0 < os.stat(self.path).st_size < _SMALLEST_DATABASE_BYTES:
            # SQLite takes a file of one byte for an empty database, and would overwrite it.
            raise self.error("file is not a database")
        if os.path.exists(self._log_path):
            # The file may be someone else's database. Closing a writable connection would fold
            # its log into it, so look with a read-only one first.
            with closing(self._open("ro", MAX_LOCK_WAIT_SECONDS)) as db:
                self._format(db)

    def _format(self, db: sqlite3.Connection) -> int | None:
        """The journal's format, or None if there is one to create. Any other file is refused."""
        ((application, version, tables),) = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchall()
        if self._create and not (application or version or tables):
            return None
        if application != APPLICATION_ID:
            raise self.error("this is not a recovery-evidence journal")
        if not 1 <= version <= FORMAT:
            raise self.error(f"it has format {version}, and this release reads up to {FORMAT}")
        return int(version)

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
