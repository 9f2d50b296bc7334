"""Holds a consumer's retry loop to the rule."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from typing_extensions import override

from .. import InterruptionEvidence, RetryDisposition, decide, explain
from ..recording import Interrupted
from ._search import Case, Ending, search
from ._states import all_states, states_with

_Fault = InterruptionEvidence | None  # None is a cancellation


class _LoopCase(Case[_Fault]):
    def __init__(self, faults: Sequence[_Fault], is_async: bool) -> None:
        super().__init__(faults, is_async)
        self._endings: list[Ending] = []

    @override
    def argument(self) -> object:
        def task() -> object:
            ending = self._next_ending()
            self.note(f"task() {_describe(ending)}")
            self._endings.append(ending)
            if ending.error is not None:
                raise ending.error
            return ending.value

        return self.expose(task)

    def _next_ending(self) -> Ending:
        if len(self._endings) >= len(self.faults):
            return Ending(value=["the result"])
        fault = self.faults[len(self._endings)]
        return Ending(error=self.cancellation if fault is None else Interrupted(fault))

    @override
    def broken_law(self, ending: Ending) -> str | None:
        if not self._endings:
            return "the loop never called the task"
        *earlier, last = self._endings
        for retried in earlier:
            if not _is_safe(retried):
                return f"the loop called the task again after it {_describe(retried)}"
        if not earlier and _is_safe(last):
            return "the loop did not retry a safe first failure"
        if last.error is self.cancellation:
            if not isinstance(ending.error, type(self.cancellation)):
                return "the loop did not let the cancellation through"
        elif ending.error is not last.error or ending.value is not last.value:
            return "the loop did not hand back the task's last result or that same error"
        return None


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


def check_retry_loop(run: Callable[[Any], object], *, seed: int = 0, cases: int = 200) -> None:
    """Raise `AssertionError` unless `run(task)` retries `task()` by the rule.

    The task returns a value or raises `Interrupted`. The loop must retry after a safe first
    failure, never after an unsafe one, hand back the result or that same error, and let
    cancellation through. An async `run` awaits the task.
    """
    singles: list[_Fault] = [None, *all_states()]
    safe = states_with(RetryDisposition.SAFE_TO_RETRY)

    def draw(generator: random.Random, length: int) -> list[_Fault]:
        # Only safe faults lead a good loop on to the next.
        last = generator.choice(singles) if generator.random() < 0.8 else None
        return [*generator.choices(safe, k=length - 1), last]

    search("check_retry_loop", run, _LoopCase, singles=singles, draw=draw, seed=seed, cases=cases)
