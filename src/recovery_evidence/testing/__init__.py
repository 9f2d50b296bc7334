"""Strategies and checks for your own test suite. Needs the `testing` extra."""

from ._states import all_states, check_decision
from ._strategies import attempt_ids, causes, cleanup_facts, evidence, outcomes

__all__ = [
    "all_states",
    "attempt_ids",
    "causes",
    "check_decision",
    "cleanup_facts",
    "evidence",
    "outcomes",
]
