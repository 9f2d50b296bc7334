"""The protocol as a Python child speaks it. Without an observer, nothing is said."""

import os
import stat
import threading
from contextlib import suppress

from ._protocol import FD_VARIABLE, INODE_VARIABLE, REPLY, check_name

_lock = threading.RLock()  # only one line may await its reply
_is_waiting = False

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def point(name: str) -> None:
    """Say that this point is reached. The observer may kill the process here."""
    check_name("name", name)
    _say(f"point {name}")


def effect() -> None:
    """Say that an effect is about to begin. It returns once the mark is recorded."""
    _say("effect")


def done() -> None:
    """Report success, which also marks."""
    _say("done")


def failed(name: str) -> None:
    """Report a failure. The name becomes the first cause."""
    check_name("name", name)
    _say(f"failed {name}")


def _say(line: str) -> None:
    """Stops with `SystemExit`, since an `except Exception` must not go on to the effect."""
    global _is_waiting
    number = os.environ.get(FD_VARIABLE)
    if not number:
        return
    with _lock:
        if not _is_our_socket(number):
            raise SystemExit(
                f"{FD_VARIABLE} is not the observer's socket here: keep it open, and give it to "
                "a subprocess with pass_fds"
            )
        # After an exception cut a wait short, that line's reply would pass for this one's.
        if not _is_waiting:
            _is_waiting = True
            with suppress(ConnectionError):
                os.write(int(number), line.encode() + b"\n")
                _is_waiting = not os.read(int(number), len(REPLY))
        if _is_waiting:
            raise SystemExit("the observer did not reply, so this process must stop")


def _is_our_socket(number: str) -> bool:
    """A subprocess inherits the variable, but may have a file of its own under that number."""
    try:
        found = os.fstat(int(number))
    except (OSError, ValueError, OverflowError):
        return False
    inode = os.environ.get(INODE_VARIABLE)
    return stat.S_ISSOCK(found.st_mode) and inode in (None, str(found.st_ino))
