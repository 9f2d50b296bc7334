"""Runs any command, and observes from outside how it ends. POSIX only.

The parent calls `run` or `kill_at_each_point`. A child that is written in Python can call `point`,
`effect`, `done` and `failed`. Those four do nothing when the child is run in any other way.
"""

from ..._util.public import publish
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
