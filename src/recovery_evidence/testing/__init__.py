"""Checks and Hypothesis strategies for your own test suite. Needs the `testing` extra."""

from typing import TYPE_CHECKING

from .. import Interrupted
from .._util.public import publish
from ._decision import check_decision
from ._states import all_states
from ._strategies import attempt_ids, causes, cleanup_facts, evidence, outcomes

if TYPE_CHECKING:
    from ._at_most_once import check_at_most_once
    from ._real_code import check_http, check_tcp
    from ._retry_loop import check_retry_loop
    from ._sockets.report import Report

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

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """These checks load the journals, a server and TLS, which a strategy does not need."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        global Report, check_at_most_once, check_http, check_retry_loop, check_tcp
        from ._at_most_once import check_at_most_once
        from ._real_code import check_http, check_tcp
        from ._retry_loop import check_retry_loop
        from ._sockets.report import Report

        publish(globals())
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
