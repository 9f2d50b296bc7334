"""Strategies and checks for your own test suite. Needs the `testing` extra."""

from ..recording import Interrupted
from ._at_most_once import check_at_most_once
from ._decision import check_decision
from ._retry_loop import check_retry_loop
from ._states import all_states
from ._strategies import attempt_ids, causes, cleanup_facts, evidence, outcomes

__all__ = [
    "Interrupted",
    "all_states",
    "attempt_ids",
    "causes",
    "check_at_most_once",
    "check_decision",
    "check_retry_loop",
    "cleanup_facts",
    "evidence",
    "outcomes",
]
