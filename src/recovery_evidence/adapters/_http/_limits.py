"""The limits of the HTTP adapters."""

from typing import Final

MAX_UNFOLLOWED_REDIRECTS: Final = 1024  # remembered for one attempt; past it, the oldest is dropped
