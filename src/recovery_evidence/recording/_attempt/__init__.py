"""A running attempt: what its block sees, what only its owner knows, and how attempts nest."""

from .attempt import manual

__all__ = ["manual"]  # a pickle of release 0.1 looks for it here
