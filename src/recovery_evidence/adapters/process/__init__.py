"""Runs any command, and observes from outside how it ends. POSIX only."""

from ..._public import publish
from ._run import KillPointNotReachedError, Result, kill_at_each_point, run
from ._speaker import done, effect, failed, point

__all__ = [
    "KillPointNotReachedError",
    "Result",
    "done",
    "effect",
    "failed",
    "kill_at_each_point",
    "point",
    "run",
]

publish(globals())
