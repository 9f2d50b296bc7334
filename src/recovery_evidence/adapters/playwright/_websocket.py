"""Copies a WebSocket's bytes in both directions, without reading its frames.

One thread serves both directions, as a TLS socket must not be used by two at once. It never blocks
on a write: a site that is itself blocked in sending to the page would not read.
"""

import selectors
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

READ_BYTES = 64 * 1024  # more than a TLS record, so that no read leaves decrypted bytes behind

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def pump(page: socket.socket, site: socket.socket, *, before_writing: Callable[[], None]) -> None:
    """Returns when either side hangs up. `before_writing` can raise to stop the page's bytes."""
    other = {page: site, site: page}
    unsent = {page: b"", site: b""}  # by the side that they are for
    page.setblocking(False)
    site.setblocking(False)
    while True:
        for side, events in _wait(other, unsent):
            if events & selectors.EVENT_WRITE:
                if side is site:
                    before_writing()
                with suppress(*_NOT_NOW):
                    unsent[side] = unsent[side][side.send(unsent[side]) :]
            if events & selectors.EVENT_READ:
                with suppress(*_NOT_NOW):
                    unsent[other[side]] = side.recv(READ_BYTES)
                    if not unsent[other[side]]:
                        return


def _wait(
    other: dict[socket.socket, socket.socket], unsent: dict[socket.socket, bytes]
) -> list[tuple[socket.socket, int]]:
    """A side is read only once its last bytes have been passed on, which keeps memory flat."""
    with selectors.DefaultSelector() as selector:
        for side in other:
            events = selectors.EVENT_WRITE if unsent[side] else 0
            events |= 0 if unsent[other[side]] else selectors.EVENT_READ
            if events:
                selector.register(side, events, side)
        return [(key.data, events) for key, events in selector.select()]
