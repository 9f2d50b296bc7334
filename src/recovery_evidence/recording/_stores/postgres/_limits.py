"""The limits of a PostgreSQL journal."""

from typing import Final

MAX_CONNECTIONS: Final = 256  # the most that `connections` may be
