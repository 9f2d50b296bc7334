"""Checks that the caller's retry loop follows the rule."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
from typing_extensions import override

from .. import AttemptId, Interrupted, InterruptionEvidence, RetryDisposition, decide, explain
from .._util.checks import wrong_type
from ._calling import Caller, RunResult
from ._search import Trial, search
from ._states import all_states, states_with

_Fault = InterruptionEvidence | None  # None is a cancellation
_MakeError = Callable[[InterruptionEvidence], Exception]


@attrs.frozen
class _Call:
    """One call of the task. It has evidence if it was interrupted."""

    ending: RunResult
    evidence: InterruptionEvidence | None = None

    @property
    def is_safe(self) -> bool:
        return self.evidence is not None and decide(self.evidence) is RetryDisposition.SAFE_TO_RETRY

    def __str__(self) -> str:
        if self.evidence is None:
            return "returned" if self.ending.error is None else "was cancelled"
        reasons = ", ".join(reason.value for reason in explain(self.evidence))
        return f"was interrupted ({self.evidence.kind.value}; {reasons or 'safe to retry'})"


@attrs.define(kw_only=True)
class _Shared:
    """What all the cases of one check share."""

    make_error: _MakeError
    allow_stricter: bool
    has_seen_retry: bool = False


class _LoopCase(Trial[_Fault]):
    def __init__(self, faults: Sequence[_Fault], caller: Caller, shared: _Shared) -> None:
        super().__init__(faults, caller)
        self._shared = shared
        self._task_calls: list[_Call] = []

    @override
    def play(self) -> str | None:
        def answer() -> object:
            task.attempt = AttemptId(operation="task", number=len(self._task_calls) + 1)
            call = self._next_call(task.attempt)
            self.note(f"task() {call}")
            self._task_calls.append(call)
            if call.ending.error is not None:
                raise call.ending.error
            return call.ending.value

        task: Any = self.caller.expose(answer)
        task.attempt = None
        self.run_with(task)
        self._shared.has_seen_retry |= len(self._task_calls) > 1
        return self._broken_law(self.ending)

    def _next_call(self, attempt: AttemptId) -> _Call:
        if len(self._task_calls) >= len(self.faults):
            return _Call(RunResult(value=["the result"]))
        fault = self.faults[len(self._task_calls)]
        if fault is None:
            return _Call(RunResult(error=self.caller.cancellation))
        evidence = attrs.evolve(fault, attempt=attempt)
        return _Call(RunResult(error=self._shared.make_error(evidence)), evidence)

    def _broken_law(self, ending: RunResult) -> str | None:
        if not self._task_calls:
            return "the loop never called the task"
        *earlier, last = self._task_calls
        for retried in earlier:
            if not retried.is_safe:
                return f"the loop called the task again after it {retried}"
        if not earlier and last.is_safe and not self._shared.allow_stricter:
            return "the loop did not retry a safe first failure"
        if last.ending.error is self.caller.cancellation:
            if not _is_or_wraps_only(ending.error, type(last.ending.error)):
                return "the loop did not let the cancellation through"
        elif ending.error is not last.ending.error or ending.value is not last.ending.value:
            return "the loop did not hand back the task's last result or that same error"
        return None


def _is_or_wraps_only(error: BaseException | None, cls: type[BaseException]) -> bool:
    """A trio nursery wraps even a cancellation in an exception group."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_or_wraps_only(each, cls) for each in error.exceptions)
    return isinstance(error, cls)


def check_retry_loop(
    run: Callable[[Any], object],
    *,
    error: Callable[[InterruptionEvidence], Exception] = Interrupted,
    seed: int = 0,
    cases: int = 200,
    allow_stricter: bool = False,
) -> None:
    """Test that a retry loop follows the rule.

    The loop must retry a first failure that is safe, and never one that is unsafe. It must end with
    the task's last result or with that very error, and let a cancellation through.

    Args:
        run: The loop. It gets a `task` to call, which returns a value or raises. An async `run`
            awaits it. `task.attempt` is the `AttemptId` of its latest call.
        error: A function that makes the exception that the task raises, from its evidence. Pass
            it if your loop catches an exception of your own, and not `Interrupted`.
        seed: Chooses the longer scripts of faults, which follow the single faults.
        cases: The number of scripts to try in all.
        allow_stricter: Let the loop give up after a safe failure too. It must still retry some.

    Raises:
        AssertionError: The loop broke one of those laws. The text has the smallest failing history,
            and the call that replays it.
        TypeError: An argument has the wrong type.
        ValueError: `seed` or `cases` is out of range.

    Example:
        >>> from recovery_evidence import Interrupted, RetryDisposition, decide, testing
        >>> def retry_once(task):
        ...     try:
        ...         return task()
        ...     except Interrupted as error:
        ...         if decide(error.evidence) is not RetryDisposition.SAFE_TO_RETRY:
        ...             raise
        ...     return task()
        >>> testing.check_retry_loop(retry_once)
    """
    if not callable(error):
        wrong_type("error", error, "a function")
    # Inside a case, the loop would take a mistake in this function for the task's failure.
    if not isinstance(sample := error(all_states()[0]), Exception):
        wrong_type("error's answer", sample, "an exception")
    shared = _Shared(make_error=error, allow_stricter=allow_stricter)
    singles: list[_Fault] = [None, *all_states()]
    safe = states_with(RetryDisposition.SAFE_TO_RETRY)

    def draw(generator: random.Random, length: int) -> list[_Fault]:
        # A good loop stops at the first unsafe fault, so only the last one may be unsafe.
        last = generator.choice(singles) if generator.random() < 0.8 else None
        return [*generator.choices(safe, k=length - 1), last]

    search(
        "check_retry_loop",
        run,
        partial(_LoopCase, shared=shared),
        singles=singles,
        draw=draw,
        seed=seed,
        cases=cases,
        flags={"allow_stricter": allow_stricter},
        hooks=[] if error is Interrupted else ["error"],
    )
    if not shared.has_seen_retry:
        raise AssertionError(
            "no case was retried, so nothing shows that the loop follows the rule. If it catches "
            "an exception of its own, pass error=, a function that makes one from evidence. If "
            "you lowered cases=, raise it."
        )
