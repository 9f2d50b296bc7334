"""Checks and Hypothesis strategies for your own test suite. Needs the `testing` extra."""

from .. import Interrupted
from .._public import publish
from ._at_most_once import check_at_most_once
from ._decision import check_decision
from ._real_code import check_http, check_tcp
from ._retry_loop import check_retry_loop
from ._sockets.report import Report
from ._states import all_states
from ._strategies import attempt_ids, causes, cleanup_facts, evidence, outcomes

__all__ = [
    "Interrupted",
    "Report",
    "all_states",
    "attempt_ids",
    "causes",
    "check_at_most_once",
    "check_decision",
    "check_http",
    "check_retry_loop",
    "check_tcp",
    "cleanup_facts",
    "evidence",
    "outcomes",
]

publish(globals())
