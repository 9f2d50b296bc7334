"""`run`: checks its arguments, and runs the child as a gated attempt."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import final

import attrs

from ... import Outcome
from ...recording import Interrupted, MemoryJournal, Operation, manual
from ...recording._for_adapters import refuse_lease
from ._child import Job
from ._observer import Observer
from ._protocol import is_name

_Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_FD_VARIABLE = b"RECOVERY_EVIDENCE_FD"
_FD = b"3"  # where the supervisor puts the socket


@final
@attrs.frozen(kw_only=True)
class Result:
    """How a child ended, and what it said."""

    outcome: Outcome
    returncode: int | None
    """Negative for a signal. None if nobody saw the child end."""
    stdout: bytes
    stderr: bytes
    truncated: bool
    """Whether either stream went past the bound, and only its start was kept."""
    points: tuple[str, ...]


class KillPointNotReachedError(RuntimeError):
    """The child ended before `kill_at`, so the crash test tested nothing. See `result`."""

    def __init__(self, point: str, result: Result) -> None:
        super().__init__(point, result)
        self.result = result

    def __str__(self) -> str:
        category = self.result.outcome.category.value
        return f"the child never reached point {self.args[0]!r}; it ended as {category}"


def run(
    argv: Sequence[_Word],
    *,
    timeout: float,
    operation: Operation | None = None,
    child_marks: bool = False,
    kill_at: str | None = None,
    cwd: _Word | None = None,
    env: Mapping[str, str] | None = None,
) -> Result:
    """Run `argv` for at most `timeout` seconds, stop its descendants, and say how it ended.

    With `operation`, the run is a gated attempt. By default it is marked at the spawn, and exit
    status 0 reports success. `child_marks=True` is your promise that the child speaks the line
    protocol on `RECOVERY_EVIDENCE_FD`. `kill_at` announces a SIGKILL at one of its points.
    """
    _check(timeout, operation, child_marks, kill_at)
    job = _job(argv, cwd, env, child_marks)
    # Even an ungated child must mark the attempts around this call, and obey their seals.
    gate = (operation or MemoryJournal().operation("process.run")).attempt(manual)
    with suppress(Interrupted), gate as attempt:
        refuse_lease(attempt, "a child process")
        observer = Observer(attempt, job, kill_at)
        observer.watch(timeout)
        child = observer.child
        if (errno := child.news.get("errno")) is not None:
            raise OSError(errno, os.strerror(errno), child.news["filename"])
        if observer.refusal is not None:
            raise observer.refusal
        outcome = observer.outcome(attempt.id if operation else None)
        if operation and outcome.evidence:
            raise Interrupted(outcome.evidence)
    result = Result(
        outcome=outcome,
        returncode=child.news.get("status"),
        stdout=bytes(child.stdout),
        stderr=bytes(child.stderr),
        truncated=child.truncated,
        points=tuple(observer.points),
    )
    if kill_at is not None and not observer.reached_kill_point:
        raise KillPointNotReachedError(kill_at, result)
    return result


def _check(timeout: object, operation: object, child_marks: object, kill_at: object) -> None:
    if os.name != "posix" or not hasattr(os, "waitid"):
        raise NotImplementedError("the process adapter needs POSIX, and on macOS Python 3.13")
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)):
        raise TypeError(f"timeout: expected seconds, got {type(timeout).__name__}")
    if not 0 < timeout < math.inf:
        raise ValueError("timeout: expected a finite number of seconds above 0")
    if operation is not None and not isinstance(operation, Operation):
        raise TypeError(f"operation: expected an Operation, got {type(operation).__name__}")
    if not isinstance(child_marks, bool):
        raise TypeError(f"child_marks: expected bool, got {type(child_marks).__name__}")
    if kill_at is not None:
        if not isinstance(kill_at, str):
            raise TypeError(f"kill_at: expected str, got {type(kill_at).__name__}")
        if not child_marks or not is_name(kill_at):
            raise ValueError("kill_at: expected a point's name, and child_marks=True")


def _job(
    argv: Sequence[_Word], cwd: _Word | None, env: Mapping[str, str] | None, child_marks: bool
) -> Job:
    if isinstance(argv, (str, bytes, os.PathLike)):
        raise TypeError("argv: expected a list of words; for a shell, write ['sh', '-c', line]")
    words = [_encode("argv", word) for word in argv]
    if not words:
        raise ValueError("argv: expected a program to run")
    variables = {
        _encode("env", name): _encode("env", value)
        for name, value in (os.environ if env is None else env).items()
    }
    if any(b"=" in name or not name for name in variables):
        raise ValueError("env: expected names that are not empty and have no '='")
    variables.pop(_FD_VARIABLE, None)  # ours, if we are someone's child too
    if child_marks:
        variables[_FD_VARIABLE] = _FD
    folder = None if cwd is None else _encode("cwd", cwd)
    if folder == b"":
        raise ValueError("cwd: expected a folder, or None")
    return Job(words, folder, variables, child_marks)


def _encode(field: str, word: _Word) -> bytes:
    try:
        raw = os.fsencode(word)
    except TypeError:
        raise TypeError(f"{field}: expected text or a path, got {type(word).__name__}") from None
    if b"\0" in raw:
        raise ValueError(f"{field}: expected no NUL character")
    return raw
