"""The relay's bounds."""

from typing import Final

MAX_RELAY_CONNECTIONS: Final = 256  # of one attempt's browser context; further ones are closed
MAX_RELAY_HEAD_BYTES: Final = 128 * 1024  # a request's first line and headers
MAX_BUFFERED_BODY_BYTES: Final = 4 * 1024 * 1024  # a larger request body is streamed
MAX_PASSWORD_WAIT_SECONDS: Final = 30.0  # of silence, on a connection that has shown no password
MAX_RELAY_STOP_SECONDS: Final = 1.0  # for the relay's threads, at the end of an attempt
