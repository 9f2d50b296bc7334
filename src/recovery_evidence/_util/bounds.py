"""Every limit in the library. docs/reference/guarantees.md has those that a caller can meet."""

from typing import Final

_MIB: Final = 1024 * 1024

MAX_NAME_CHARS: Final = 256  # also a scope and a stack frame
MAX_TEXT_CHARS: Final = 1024  # a message or note
MAX_RECEIPT_CHARS: Final = 262_144
MAX_STACK_FRAMES: Final = 32
MAX_CAUSES: Final = 16
MAX_ATTEMPTS: Final = 10_000

MAX_RECORD_BYTES: Final = 4 * _MIB
MAX_ARRAY_BYTES: Final = 64 * _MIB

MAX_NESTING: Final = 32
MAX_STANDING_MARKS: Final = 10_000  # of one attempt; later ones cannot be refuted
MAX_LEASE_SECONDS: Final = 30 * 24 * 3600.0
MAX_VOIDED_OWNERS: Final = 16  # remembered for one operation
MAX_FOLLOWED_ATTEMPTS: Final = 10_000  # async ones whose state `retry_if` knows without a read
MAX_LOCK_WAIT_SECONDS: Final = 10.0
MAX_OPENING_WAIT_SECONDS: Final = 30.0  # for another thread that is opening a deferred journal
MAX_BATCH_ROWS: Final = 500  # listed, pruned or copied at a time
MAX_BATCH_BYTES: Final = 2 * _MIB  # a batch to list or copy ends once it holds about this much
MAX_LOG_BYTES: Final = 4 * _MIB  # SQLite's log is folded into the file past this

MAX_REMEMBERED_NAMES: Final = 10_000  # for which a process knows the `once` function that used them
MAX_CALL_SHAPES: Final = 128  # of one such function, whose fit to its hooks is remembered

MAX_SERVER_WAIT_SECONDS: Final = 10.0  # for one read or write of a PostgreSQL journal
MAX_BULK_WAIT_SECONDS: Final = 120.0  # for its `counts`, and for one batch of a copy
MAX_CONNECTIONS: Final = 256  # the most that its `connections` may be
MAX_URL_CHARS: Final = 8192
MAX_SCHEMA_BYTES: Final = 63  # PostgreSQL would cut a longer name short

MAX_REQUESTS_IN_DOUBT: Final = 1024  # in one attempt; past it, every write counts as a repeat
MAX_REMEMBERED_REQUESTS: Final = 100_000  # successes of one attempt, and as many failures
MAX_MAIL_BOUNDARIES: Final = 100  # that are left out when two mails are compared

MAX_RELAY_CONNECTIONS: Final = 256  # of one attempt's browser context; further ones are closed
MAX_RELAY_HEAD_BYTES: Final = 128 * 1024  # a request's first line and headers
MAX_BUFFERED_BODY_BYTES: Final = 4 * _MIB  # a larger request body is streamed
MAX_PASSWORD_WAIT_SECONDS: Final = 30.0  # of silence, on a connection that has shown no password
MAX_RELAY_STOP_SECONDS: Final = 1.0  # for the relay's threads, at the end of an attempt
MAX_SITE_WAIT_SECONDS: Final = 30.0  # for the relay's own client to connect, or to send a part
MAX_LOGGED_REASONS: Final = 100  # for which one attempt's page requests failed
MAX_BODY_WAIT_SECONDS: Final = 1.0  # for a response's end, before a page's next write is refused

# Half of 30 s, the default visibility timeout of an SQS queue that Celery did not create itself.
MAX_COUNTDOWN_SECONDS: Final = 15.0
MAX_WAITS: Final = 400  # of one Celery task for the journal, which makes about 100 minutes
MAX_REDELIVERY_PAUSE_SECONDS: Final = 60.0  # for a Temporal activity that waits

MAX_OUTPUT_BYTES: Final = 1 * _MIB  # for each of a child's two streams
MAX_POINTS: Final = 10_000
MAX_LINE_BYTES: Final = len("failed \r\n") + 4 * MAX_NAME_CHARS  # a name at its longest in UTF-8
MAX_SUPERVISOR_START_SECONDS: Final = 30.0  # before a child's own timeout begins
MAX_CLEANUP_SECONDS: Final = 5.0
MAX_NEW_CONTEXT_SECONDS: Final = 15.0  # for a browser, which may have stored state to load

MAX_SEED: Final = 2**64 - 1
MAX_CASES: Final = 1_000_000
MAX_CALLS_PER_CASE: Final = 100

MAX_RUN_SECONDS: Final = 30.0  # for one call of `run`, in `check_http` or `check_tcp`
MAX_SILENCE_SECONDS: Final = 3.0  # for its client to give up on an answer
MAX_PROVIDER_SECONDS: Final = 10.0  # for the caller's fake or server to answer, or to finish
MAX_LEFTOVER_SECONDS: Final = 3.0  # for the tasks that an async `run` leaves when it raises
MAX_CALLS_OF_RUN: Final = 3  # in one case, with `crashes=True`
MAX_OUTAGE_FAILURES: Final = 200  # before `run` counts as never giving up
MAX_INTERIM_ANSWERS: Final = 10  # with a 1xx status, before a fake server gives its answer
MAX_HOSTS: Final = 100  # of one check
MAX_CASE_REQUESTS: Final = 1000  # also the connections, and the turns of `check_tcp`
MAX_BODY_BYTES: Final = 16 * _MIB  # of a request, an answer or a turn in such a check
MAX_SHOWN_CHARS: Final = 120  # of a path or an effect's name, in its report
MAX_SHOWN_LINES: Final = 24  # of one history there
MAX_SHOWN_ITEMS: Final = 20  # of each list there
