"""Registers our strategies, so that `from_type` works for our values.

Hypothesis calls `register` on every `import hypothesis`. That import may come from our own
`testing` package while it is half loaded, so the strategies are imported only when they are used.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

from . import AttemptId, Cause, CleanupFacts, InterruptionEvidence, Outcome

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_STRATEGY_NAMES = {
    AttemptId: "attempt_ids",
    Cause: "causes",
    CleanupFacts: "cleanup_facts",
    InterruptionEvidence: "evidence",
    Outcome: "outcomes",
}


def register() -> None:
    from hypothesis.strategies import register_type_strategy

    for cls, name in _STRATEGY_NAMES.items():
        register_type_strategy(cls, partial(_strategy, name))


def _strategy(name: str, _: type) -> "SearchStrategy[Any]":
    from . import testing

    strategy: SearchStrategy[Any] = getattr(testing, name)()
    return strategy
