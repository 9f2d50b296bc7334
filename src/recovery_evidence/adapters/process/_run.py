"""Checks the arguments, and runs a child as a gated attempt: once, or once for each point."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import final

import attrs

from ... import Outcome, TerminalCategory
from ...recording import Interrupted, MemoryJournal, Operation, manual
from ...recording._for_adapters import refuse_lease, set_category
from ._child import Job
from ._observer import Observer
from ._protocol import check_name

_Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_SHOWN_STDERR_BYTES = 1000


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
    status 0 reports success. `child_marks=True` is your promise that the child marks each effect
    through the line protocol. `kill_at` announces a SIGKILL at one of its points. Only with one
    of these two does the child get the protocol's socket.
    """
    _check(timeout, operation, child_marks, kill_at)
    job = _job(argv, cwd, env, child_marks, has_socket=child_marks or kill_at is not None)
    return _run(job, timeout, operation, kill_at)


def kill_at_each_point(
    argv: Sequence[_Word],
    *,
    timeout: float,
    child_marks: bool = False,
    before_each: Callable[[], object] | None = None,
    cwd: _Word | None = None,
    env: Mapping[str, str] | None = None,
) -> Iterator[tuple[str, Result]]:
    """Run `argv` unharmed to find its points. Then yield each with the result of a kill there.

    `before_each` is called before every run, to reset what the child changes. A run starts only
    when its result is asked for. A name that the child passes twice is killed at its first.
    """
    _check(timeout, None, child_marks, None)
    if before_each is not None and not callable(before_each):
        raise TypeError(f"before_each: expected a function, got {type(before_each).__name__}")
    job = _job(argv, cwd, env, child_marks, has_socket=True)

    def run_afresh(kill_at: str | None) -> Result:
        if before_each is not None:
            before_each()
        return _run(job, timeout, None, kill_at)

    def kills() -> Iterator[tuple[str, Result]]:
        for point in _points_of(run_afresh(None)):
            yield point, run_afresh(point)

    return kills()


def _points_of(unharmed: Result) -> list[str]:
    """A harness that silently missed some points, or had none, would pass for a good one."""
    category = unharmed.outcome.category
    if category is not TerminalCategory.COMPLETED:
        stderr = unharmed.stderr[-_SHOWN_STDERR_BYTES:].decode(errors="replace")
        raise RuntimeError(
            f"the child must complete when it is not killed, but ended as {category.value} "
            f"with status {unharmed.returncode}; its standard error ends {stderr!r}"
        )
    if not unharmed.points:
        raise RuntimeError("the child passed no point, so there is nowhere to kill it")
    return list(dict.fromkeys(unharmed.points))


def _run(job: Job, timeout: float, operation: Operation | None, kill_at: str | None) -> Result:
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
        set_category(attempt, outcome.category)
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
        check_name("kill_at", kill_at)


def _job(
    argv: Sequence[_Word],
    cwd: _Word | None,
    env: Mapping[str, str] | None,
    child_marks: bool,
    *,
    has_socket: bool,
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
    folder = None if cwd is None else _encode("cwd", cwd)
    if folder == b"":
        raise ValueError("cwd: expected a folder, or None")
    return Job(words, folder, variables, child_marks, has_socket)


def _encode(field: str, word: _Word) -> bytes:
    try:
        raw = os.fsencode(word)
    except TypeError:
        raise TypeError(f"{field}: expected text or a path, got {type(word).__name__}") from None
    if b"\0" in raw:
        raise ValueError(f"{field}: expected no NUL character")
    return raw
