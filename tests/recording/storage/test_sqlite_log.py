"""SQLite's log: a checkpoint loses no commit, and the log does not stay large."""

import ctypes
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from recovery_evidence.recording import SqliteJournal
from tests.support import python
from tests.support.journals import succeed

MIB = 1024 * 1024

TRY_TO_WRITE = """
import sqlite3, sys
try:
    sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
except sqlite3.OperationalError as error:
    print(error)"""


def log_bytes(path):
    return os.path.getsize(f"{path}-wal")


def write_megabytes(journal, count, prefix):
    for number in range(count * 16):
        succeed(journal.operation(f"{prefix}{number}"), "r" * (MIB // 32))


def shared_sqlite():
    maps = Path("/proc/self/maps").read_text().split() if sys.platform == "linux" else []
    found = [word for word in maps if "libsqlite3" in word]
    return ctypes.CDLL(found[0]) if found else pytest.skip("needs Linux and a shared libsqlite3")


def test_no_other_process_can_commit_during_any_checkpoint(path):
    """A commit that overlaps a checkpoint is lost by SQLite 3.40, so a completion could be."""
    journal, answers = SqliteJournal(path), []
    db = journal._recorder._store._file._db
    handle = ctypes.c_void_p.from_address(id(db) + object.__basicsize__)  # its first field
    file = ctypes.POINTER(ctypes.c_void_p)()
    file_pointer, shm_lock, checkpoint_lock, exclusive = 7, 14, 1, 2 | 8  # SQLite's own numbers
    shared_sqlite().sqlite3_file_control(handle, b"main", file_pointer, ctypes.byref(file))
    original, methods = file[0], (ctypes.c_void_p * 19)()
    ctypes.memmove(methods, original, ctypes.sizeof(methods))
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_int] * 3)
    real_lock = signature(methods[shm_lock])

    @signature
    def spy(target, offset, count, flags):  # SQLite's own checkpoints pass here as well
        if (offset, flags) == (checkpoint_lock, exclusive):
            answers.append(python("-I", "-S", "-c", TRY_TO_WRITE, path).stdout)
        return real_lock(target, offset, count, flags)

    methods[shm_lock] = ctypes.cast(spy, ctypes.c_void_p)
    file[0] = ctypes.addressof(methods)
    try:
        write_megabytes(journal, 12, "a")
    finally:
        file[0] = original
    assert set(answers) == {"database is locked\n"}


def test_the_log_shrinks_once_an_outside_reader_has_gone(path):
    journal = SqliteJournal(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM journal").fetchall()
        write_megabytes(journal, 8, "a")
        assert log_bytes(path) > 8 * MIB
    for number in range(30):
        succeed(journal.operation(str(number)))
    assert log_bytes(path) < 5 * MIB


def test_workers_that_each_write_little_keep_the_log_small_too(path):
    with SqliteJournal(path):  # while this is open, no close folds the log into the file
        for number in range(100):
            with SqliteJournal(path) as journal:
                succeed(journal.operation(str(number)), "r" * (MIB // 16))
        assert log_bytes(path) < 5 * MIB
