"""Checks that the caller's retry loop follows the rule."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
from typing_extensions import override

from .. import AttemptId, Interrupted, InterruptionEvidence, RetryDisposition, decide, explain
from ._calling import Caller, Ending
from ._search import Case, search
from ._states import all_states, states_with

_Fault = InterruptionEvidence | None  # None is a cancellation


class _LoopCase(Case[_Fault]):
    def __init__(self, faults: Sequence[_Fault], caller: Caller, allow_stricter: bool) -> None:
        super().__init__(faults, caller)
        self._allow_stricter = allow_stricter
        self._endings: list[Ending] = []

    @override
    def play(self) -> str | None:
        def answer() -> object:
            task.attempt = AttemptId(operation="task", number=len(self._endings) + 1)
            ending = self._next_ending(task.attempt)
            self.note(f"task() {_describe(ending)}")
            self._endings.append(ending)
            if ending.error is not None:
                raise ending.error
            return ending.value

        task: Any = self.caller.expose(answer)
        task.attempt = None
        self.run_with(task)
        return self._broken_law(self.ending)

    def _next_ending(self, attempt: AttemptId) -> Ending:
        if len(self._endings) >= len(self.faults):
            return Ending(value=["the result"])
        fault = self.faults[len(self._endings)]
        if fault is None:
            return Ending(error=self.caller.cancellation)
        return Ending(error=Interrupted(attrs.evolve(fault, attempt=attempt)))

    def _broken_law(self, ending: Ending) -> str | None:
        if not self._endings:
            return "the loop never called the task"
        *earlier, last = self._endings
        for retried in earlier:
            if not _is_safe(retried):
                return f"the loop called the task again after it {_describe(retried)}"
        if not earlier and _is_safe(last) and not self._allow_stricter:
            return "the loop did not retry a safe first failure"
        if last.error is self.caller.cancellation:
            if not _is_or_wraps_only(ending.error, type(last.error)):
                return "the loop did not let the cancellation through"
        elif ending.error is not last.error or ending.value is not last.value:
            return "the loop did not hand back the task's last result or that same error"
        return None


def _is_or_wraps_only(error: BaseException | None, cls: type[BaseException]) -> bool:
    """A trio nursery wraps even a cancellation in an exception group."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_or_wraps_only(each, cls) for each in error.exceptions)
    return isinstance(error, cls)


def _is_safe(ending: Ending) -> bool:
    error = ending.error
    return (
        isinstance(error, Interrupted) and decide(error.evidence) is RetryDisposition.SAFE_TO_RETRY
    )


def _describe(ending: Ending) -> str:
    if not isinstance(ending.error, Interrupted):
        return "returned" if ending.error is None else "was cancelled"
    evidence = ending.error.evidence
    reasons = ", ".join(reason.value for reason in explain(evidence))
    return f"was interrupted ({evidence.kind.value}; {reasons or 'safe to retry'})"


def check_retry_loop(
    run: Callable[[Any], object], *, seed: int = 0, cases: int = 200, allow_stricter: bool = False
) -> None:
    """Test that a retry loop follows the rule.

    The loop must retry a first failure that is safe, and never one that is unsafe. It must end with
    the task's last result or with that very error, and let a cancellation through.

    Args:
        run: The loop. It gets a `task` to call, which returns a value or raises `Interrupted`. An
            async `run` awaits it. `task.attempt` is the `AttemptId` of its latest call.
        seed: Chooses the longer scripts of faults, which follow the single faults.
        cases: The number of scripts to try in all.
        allow_stricter: Let the loop give up after a safe failure too.

    Raises:
        AssertionError: The loop broke one of those laws. The text has the smallest failing history,
            and the call that replays it.
        TypeError: An argument has the wrong type.
        ValueError: `seed` or `cases` is out of range.

    Example:
        >>> from recovery_evidence import RetryDisposition, decide, testing
        >>> def retry_once(task):
        ...     try:
        ...         return task()
        ...     except testing.Interrupted as error:
        ...         if decide(error.evidence) is not RetryDisposition.SAFE_TO_RETRY:
        ...             raise
        ...     return task()
        >>> testing.check_retry_loop(retry_once)
    """
    singles: list[_Fault] = [None, *all_states()]
    safe = states_with(RetryDisposition.SAFE_TO_RETRY)

    def draw(generator: random.Random, length: int) -> list[_Fault]:
        # A good loop stops at the first unsafe fault, so only the last one may be unsafe.
        last = generator.choice(singles) if generator.random() < 0.8 else None
        return [*generator.choices(safe, k=length - 1), last]

    search(
        "check_retry_loop",
        run,
        partial(_LoopCase, allow_stricter=allow_stricter),
        singles=singles,
        draw=draw,
        seed=seed,
        cases=cases,
        flags={"allow_stricter": allow_stricter},
    )
