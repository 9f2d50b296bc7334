"""The context variable that holds the innermost attempt, and the ways to step outside it.

The caller's hooks run outside, since what they do is no part of the attempt around them.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, TypeVarTuple

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")

# It holds an `Attempt` or None. The recorder lies below attempts, and cannot name their type.
innermost: ContextVar[Any] = ContextVar("recovery_evidence.attempt", default=None)

# Only `testing` sets this, to stage a worker's death. It gets the recorder and the name.
before_step: ContextVar[Callable[[Any, str], None] | None] = ContextVar(
    "recovery_evidence.before_step", default=None
)


def call_outside_attempts(hook: Callable[[*_Ts], _T], *arguments: *_Ts) -> _T:
    context = copy_context()
    context.run(innermost.set, None)
    return context.run(hook, *arguments)


async def await_outside_attempts(answer: Awaitable[_T]) -> _T:
    hidden = innermost.get()
    try:
        innermost.set(None)
        return await answer
    finally:
        innermost.set(hidden)
