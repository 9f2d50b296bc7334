"""Runs the caller's code against seeded scripts of faults, and shrinks the first that fails."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from .._util.bounds import MAX_CALLS_PER_CASE, MAX_CASES, MAX_SEED
from .._util.checks import check_int, check_type, wrong_type
from ._calling import Caller, RunResult

_F = TypeVar("_F")

_MOST_FAULTS = 12


class _Runaway(BaseException):
    """Ends a case whose code under test does not stop calling."""


class Trial(Generic[_F]):
    """One script of faults, and what happened under it."""

    def __init__(self, faults: Sequence[_F], caller: Caller) -> None:
        self.faults = faults
        self.caller = caller
        self.history: list[str] = []
        self.ending = RunResult()  # of the latest run
        self.ran_away = False
        self._calls = 0

    def play(self) -> str | None:
        """Gives the law that `run` broke, if any."""
        raise NotImplementedError

    def run_with(self, argument: object) -> None:
        self._calls = 0
        self.ending = ending = self.caller.call(argument)
        if ending.error is None:
            self.history.append(f"run returned {ending.value!r:.200}")
        else:  # The error's text may hold a pid or an age, and would differ in a replay.
            self.history.append(f"run raised {type(ending.error).__name__}")

    def note(self, call: str) -> None:
        if self._calls >= MAX_CALLS_PER_CASE:
            self.ran_away = True
            raise _Runaway
        self._calls += 1
        self.history.append(call)


def search(
    check: str,
    run: Callable[[Any], object],
    make_case: Callable[[Sequence[_F], Caller], Trial[_F]],
    *,
    singles: Sequence[_F],
    draw: Callable[[random.Random, int], list[_F]],
    seed: int,
    cases: int,
    flags: dict[str, bool],
    hooks: Sequence[str] = (),
) -> None:
    """Try no fault, then each of `singles` (plainest first), then scripts drawn from the seed.

    A replay has to pass the true `flags` again, and the functions that `hooks` names.
    """
    if not callable(run):
        wrong_type("run", run, "a function")
    check_int("seed", seed, 0, MAX_SEED)
    check_int("cases", cases, 1, MAX_CASES)
    for name, flag in flags.items():
        check_type(name, flag, bool)

    is_async = False  # the first script has no fault, so it works without knowing this

    def failure_under(faults: list[_F]) -> tuple[str, BaseException | None] | None:
        nonlocal is_async
        caller = Caller(run, is_async=is_async)
        failure = _failure(make_case(faults, caller))
        is_async = caller.is_async
        return failure

    for index, faults in zip(range(cases), _scripts(singles, draw, seed), strict=False):
        failure = failure_under(faults)
        if failure is None:
            continue
        while smaller := next(
            ((s, f) for s in _smaller(faults, singles) if (f := failure_under(s))), None
        ):
            faults, failure = smaller
        text, error = failure
        options = "".join(f", {name}=True" for name, flag in flags.items() if flag)
        options += "".join(f", {name}={name}" for name in hooks)
        raise AssertionError(
            f"{text}\nSeed {seed}, case {index}.\n"
            f"Replay: {check}(run, seed={seed}, cases={index + 1}{options})"
        ) from error


def _scripts(
    singles: Sequence[_F], draw: Callable[[random.Random, int], list[_F]], seed: int
) -> Iterator[list[_F]]:
    yield []
    yield from ([fault] for fault in singles)
    generator = random.Random(seed)
    while True:
        yield draw(generator, generator.randint(2, _MOST_FAULTS))


def _smaller(faults: list[_F], singles: Sequence[_F]) -> Iterator[list[_F]]:
    for at in range(len(faults)):
        yield faults[:at] + faults[at + 1 :]
    for at, fault in enumerate(faults):
        for plainer in singles[: singles.index(fault)]:
            yield [*faults[:at], plainer, *faults[at + 1 :]]


def _failure(case: Trial[Any]) -> tuple[str, BaseException | None] | None:
    law = case.play()
    if law is None and case.ran_away:
        law = f"it did not stop within {MAX_CALLS_PER_CASE} calls"
    if law is None:
        return None
    lines = "".join(f"\n  {line}" for line in case.history)
    return f"{law}\nSmallest failing history:{lines}", case.ending.error
