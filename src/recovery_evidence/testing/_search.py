"""Runs a consumer's code against seeded scripts of faults, and shrinks the first that fails."""

import asyncio
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import attrs

from .._bounds import MAX_CALLS_PER_CASE, MAX_CASES, MAX_SEED
from .._checks import check_int, wrong_type

_F = TypeVar("_F")
_T = TypeVar("_T")

_MOST_FAULTS = 12


class _Runaway(BaseException):
    """Ends a case whose code under test does not stop calling."""


@attrs.frozen
class Ending:
    """What `run` handed back."""

    value: object = None
    error: BaseException | None = None


class Case(Generic[_F]):
    """One script of faults, and what happened under it."""

    def __init__(self, faults: Sequence[_F], is_async: bool) -> None:
        self.faults = faults
        self.is_async = is_async
        self.history: list[str] = []
        self.cancellation = asyncio.CancelledError() if is_async else KeyboardInterrupt()

    def argument(self) -> object:
        """What `run` is given."""
        raise NotImplementedError

    def broken_law(self, ending: Ending) -> str | None:
        raise NotImplementedError

    def note(self, call: str) -> None:
        if len(self.history) >= MAX_CALLS_PER_CASE:
            raise _Runaway
        self.history.append(call)

    def expose(self, function: Callable[[], _T]) -> Callable[[], _T | Awaitable[_T]]:
        async def awaited() -> _T:
            await asyncio.sleep(0)
            return function()

        return awaited if self.is_async else function


def search(
    check: str,
    run: Callable[[Any], object],
    make_case: Callable[[Sequence[_F], bool], Case[_F]],
    *,
    singles: Sequence[_F],
    draw: Callable[[random.Random, int], list[_F]],
    seed: int,
    cases: int,
) -> None:
    """Try no fault, then each of `singles` (plainest first), then scripts drawn from the seed."""
    if not callable(run):
        wrong_type("run", run, "a function")
    check_int("seed", seed, 0, MAX_SEED)
    check_int("cases", cases, 1, MAX_CASES)
    for index, faults in zip(range(cases), _scripts(singles, draw, seed), strict=False):
        failure = _try(run, make_case, faults)
        if failure is None:
            continue
        while smaller := next(
            ((s, f) for s in _smaller(faults, singles) if (f := _try(run, make_case, s))), None
        ):
            faults, failure = smaller
        text, error = failure
        raise AssertionError(
            f"{text}\nSeed {seed}, case {index}.\n"
            f"Replay: {check}(run, seed={seed}, cases={index + 1})"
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


def _try(
    run: Callable[[Any], object],
    make_case: Callable[[Sequence[_F], bool], Case[_F]],
    faults: list[_F],
) -> tuple[str, BaseException | None] | None:
    case = make_case(faults, inspect.iscoroutinefunction(run))
    ending = _run(run, case)
    if inspect.iscoroutine(ending.value):  # such as from a lambda around an async function
        ending.value.close()
        case = make_case(faults, True)
        ending = _run(run, case)
    law = case.broken_law(ending)
    if isinstance(ending.error, _Runaway):
        law = law or f"it did not stop within {MAX_CALLS_PER_CASE} calls"
    if law is None:
        return None
    last = f"returned {ending.value!r}" if ending.error is None else f"raised {ending.error!r}"
    lines = "".join(f"\n  {line}" for line in (*case.history, f"run {last:.200}"))
    return f"{law}\nSmallest failing history:{lines}", ending.error


def _run(run: Callable[[Any], Any], case: Case[Any]) -> Ending:
    def caught(error: BaseException) -> Ending:
        if isinstance(error, KeyboardInterrupt) and error is not case.cancellation:
            raise error
        return Ending(error=error)

    async def awaited() -> Ending:
        try:
            return Ending(value=await run(case.argument()))
        except BaseException as error:
            return caught(error)

    if not case.is_async:
        try:
            return Ending(value=run(case.argument()))
        except BaseException as error:
            return caught(error)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # called from an async test, whose loop cannot be entered again
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, awaited()).result()
    return asyncio.run(awaited())
