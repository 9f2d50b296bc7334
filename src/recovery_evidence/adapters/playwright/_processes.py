"""Whether a dead browser's processes are gone. Only Linux's /proc can tell."""

import os
from collections.abc import Iterable
from typing import NamedTuple


class _Process(NamedTuple):
    parent: int
    session: int
    can_act: bool


def _read(pid: int | str) -> _Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
        state, parent, session, threads = fields[0], fields[1], fields[3], fields[17]
    except (FileNotFoundError, ProcessLookupError, IndexError):
        return None
    return _Process(int(parent), int(session), state not in b"ZX" or int(threads) > 1)


def session_of(browser_pid: int, pids: Iterable[int]) -> int | None:
    """The session that holds the browser's processes, also those that it starts later.

    None unless the browser runs below this process in a session of its own, as `launch` starts
    it. Other pids may belong to another machine.
    """
    browser = ancestor = _read(browser_pid)
    while ancestor is not None and ancestor.parent != os.getpid():
        ancestor = _read(ancestor.parent)
    if browser is None or ancestor is None or browser.session == os.getsid(0):
        return None
    sessions = {process.session for process in map(_read, pids) if process}
    return browser.session if sessions == {browser.session} else None


def is_running(pid: int) -> bool:
    process = _read(pid)
    return process is not None and process.can_act


def is_empty(session: int) -> bool:
    processes = map(_read, filter(str.isdigit, os.listdir("/proc")))
    return not any(each and each.session == session and each.can_act for each in processes)
