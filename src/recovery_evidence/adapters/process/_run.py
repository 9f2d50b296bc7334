"""Checks the arguments, and runs a child as a gated attempt: once, or once for each point."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import final

import attrs

from ... import Outcome, TerminalCategory
from ...recording import Interrupted, MemoryJournal, Operation, manual
from ...recording._internal import refuse_lease, set_category
from ._child import Launch
from ._observer import Observer
from ._protocol import check_name

_Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_SHOWN_STDERR_BYTES = 1000


@final
@attrs.frozen(kw_only=True)
class Result:
    """How a child ended, and what it wrote.

    Attributes:
        outcome: How it ended, with the evidence unless it completed.
        returncode: Its exit status, or minus the number of the signal that killed it. It is `None`
            if nobody saw the child end.
        stdout: The first MiB of its standard output.
        stderr: The first MiB of its standard error.
        truncated: Whether either stream was longer than that.
        points: The names of the points that it passed, in order.
    """

    outcome: Outcome
    returncode: int | None
    stdout: bytes
    stderr: bytes
    truncated: bool
    points: tuple[str, ...]


class KillPointNotReachedError(RuntimeError):
    """The child ended before it reached `kill_at`, so the crash test tested nothing.

    Args:
        point: The name of the point that was not reached.
        result: How the child ended instead. It is kept as the attribute `result`.
    """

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
    """Run a command, stop everything that it leaves behind, and say how it ended.

    A child that fails or is killed gives a result, and not an exception. It has not completed if
    a descendant outlives it by a quarter of a second, and has to be killed. Its standard input is
    `/dev/null`. If you call this inside an attempt, the child's marks count for that attempt too.

    Args:
        argv: The program and its arguments. No shell is used.
        timeout: The seconds after which the child is killed.
        operation: An operation of a journal. The run is then an attempt at it, and is refused
            unless the operation is ready.
        child_marks: Your promise that the child says `effect` before every effect, and `done` when
            it succeeds. Without it, the effect may have begun as soon as the child starts, and
            exit status 0 means success.
        kill_at: The name of a point. The child gets `SIGKILL` when it first reaches it.
        cwd: The child's working directory.
        env: The child's whole environment. The default is that of this process.

    Returns:
        The outcome, the exit status and the output.

    Raises:
        KillPointNotReachedError: The child ended before it reached `kill_at`.
        OSError: The program could not be started. Nothing ran, so the operation stays ready.
        AttemptRefusedError: The operation is not ready, or it refused the child's mark.
        JournalError: The journal could not be read or written.
        ValueError: The call is inside an attempt with a lease, which a child could outlive.

    Example:
        >>> from recovery_evidence import decide
        >>> from recovery_evidence.adapters import process
        >>> result = process.run(["sleep", "60"], timeout=0.1)
        >>> result.outcome.evidence.kind.name
        'TIMEOUT'
        >>> decide(result.outcome.evidence).name
        'QUARANTINE_REQUIRED'
    """
    _check(timeout, operation, child_marks, kill_at)
    launch = _launch(argv, cwd, env, child_marks, has_socket=child_marks or kill_at is not None)
    return _run(launch, timeout, operation, kill_at)


def kill_at_each_point(
    argv: Sequence[_Word],
    *,
    timeout: float,
    child_marks: bool = False,
    before_each: Callable[[], object] | None = None,
    cwd: _Word | None = None,
    env: Mapping[str, str] | None = None,
) -> Iterator[tuple[str, Result]]:
    """Run a command once to find its points, and then once for a kill at each of them.

    Each run starts only when you ask for its result, so you can inspect what one kill left behind
    before the next run begins. A point that the child passes twice is killed the first time.

    Args:
        argv: The program and its arguments.
        timeout: The seconds that each run may take.
        child_marks: The same promise as for `run`. Without it, no kill is safe to retry.
        before_each: Called before every run, to reset whatever the child changes.
        cwd: The child's working directory.
        env: The child's whole environment. The default is that of this process.

    Returns:
        An iterator over pairs of a point's name and the `Result` of the kill there.

    Raises:
        RuntimeError: The first run did not complete, or passed no point.
        KillPointNotReachedError: A later run did not reach a point that the first one passed.
    """
    _check(timeout, None, child_marks, None)
    if before_each is not None and not callable(before_each):
        raise TypeError(f"before_each: expected a function, got {type(before_each).__name__}")
    launch = _launch(argv, cwd, env, child_marks, has_socket=True)

    def run_afresh(kill_at: str | None) -> Result:
        if before_each is not None:
            before_each()
        return _run(launch, timeout, None, kill_at)

    def kills() -> Iterator[tuple[str, Result]]:
        for point in _points_of(run_afresh(None)):
            yield point, run_afresh(point)

    return kills()


def _points_of(unharmed: Result) -> list[str]:
    """If the first run failed or had no points, the test would pass without testing anything."""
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


def _run(
    launch: Launch, timeout: float, operation: Operation | None, kill_at: str | None
) -> Result:
    # Without an operation, the child still runs in an attempt, in a throwaway journal. That way it
    # marks any attempt around this call, and cannot act once such an attempt has ended.
    gate = (operation or MemoryJournal().operation("process.run")).attempt(manual)
    with suppress(Interrupted), gate as attempt:
        refuse_lease(attempt, "a child process")
        observer = Observer(attempt, launch, kill_at)
        observer.watch(timeout)
        child = observer.child
        if (errno := child.supervisor_said.get("errno")) is not None:
            raise OSError(errno, os.strerror(errno), child.supervisor_said["filename"])
        if observer.refusal is not None:
            raise observer.refusal
        outcome = observer.outcome(attempt.id if operation else None)
        set_category(attempt, outcome.category)
        if operation and outcome.evidence:
            raise Interrupted(outcome.evidence)
    result = Result(
        outcome=outcome,
        returncode=child.supervisor_said.get("status"),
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


def _launch(
    argv: Sequence[_Word],
    cwd: _Word | None,
    env: Mapping[str, str] | None,
    child_marks: bool,
    *,
    has_socket: bool,
) -> Launch:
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
    return Launch(words, folder, variables, child_marks, has_socket)


def _encode(field: str, word: _Word) -> bytes:
    try:
        raw = os.fsencode(word)
    except TypeError:
        raise TypeError(f"{field}: expected text or a path, got {type(word).__name__}") from None
    if b"\0" in raw:
        raise ValueError(f"{field}: expected no NUL character")
    return raw
