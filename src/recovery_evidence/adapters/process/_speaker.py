"""The functions that a Python child calls. They do nothing if no observer started it."""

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
    """In a child, say that it has reached a place where a crash test may kill it.

    Args:
        name: The point's name: 1 to 256 printable characters, with no space at either end.

    Raises:
        SystemExit: The observer did not reply, or this is a subprocess that lacks its socket.
    """
    check_name("name", name)
    _say(f"point {name}")


def effect() -> None:
    """In a child, say that an effect is about to begin, and wait until that is recorded.

    Raises:
        SystemExit: The observer did not reply, so the effect must not begin.
    """
    _say("effect")


def done() -> None:
    """In a child, report success. That also records that the effect may have happened.

    Raises:
        SystemExit: The observer did not reply, or this is a subprocess that lacks its socket.
    """
    _say("done")


def failed(name: str) -> None:
    """In a child, report a failure.

    Args:
        name: What went wrong, in the form of a point's name. It becomes the evidence's first cause.

    Raises:
        SystemExit: The observer did not reply, or this is a subprocess that lacks its socket.
    """
    check_name("name", name)
    _say(f"failed {name}")


def _say(line: str) -> None:
    """Send a line, and wait for the reply.

    Without a reply this raises `SystemExit`, so that a child's `except Exception` cannot swallow
    the error and go on to the effect.
    """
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
        # If an exception interrupted an earlier wait, that line's reply is still unread, and
        # would be mistaken for the reply to this one. So the child cannot go on.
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
