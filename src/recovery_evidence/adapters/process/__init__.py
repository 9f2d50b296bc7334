"""Runs any command, and observes from outside how it ends. POSIX only."""

from ..._public import publish
from ._run import KillPointNotReachedError, Result, run

__all__ = ["KillPointNotReachedError", "Result", "run"]

publish(globals())
