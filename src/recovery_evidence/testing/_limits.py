"""The bounds of `check_http` and `check_tcp`."""

from typing import Final

MAX_RUN_SECONDS: Final = 30.0  # for one call of `run`
MAX_SILENCE_SECONDS: Final = 3.0  # for a client to give up on an answer
MAX_PROVIDER_SECONDS: Final = 10.0  # for the caller's fake or server to answer, or to finish
MAX_LEFTOVER_SECONDS: Final = 3.0  # for the tasks that an async `run` leaves when it raises
MAX_CALLS_OF_RUN: Final = 3  # in one case, with `crashes=True`
MAX_CASE_REQUESTS: Final = 1000  # also the connections, and the turns of `check_tcp`
MAX_BODY_BYTES: Final = 16 * 1024 * 1024  # of a request, an answer or a turn

MAX_SHOWN_CHARS: Final = 120  # of a path or an effect's name, in a report
MAX_SHOWN_LINES: Final = 24  # of one history
MAX_SHOWN_ITEMS: Final = 20  # of each list in a report
