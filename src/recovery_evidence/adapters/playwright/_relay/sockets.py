"""Work on bare sockets: waiting for one, waking its thread, and copying a WebSocket's bytes."""

import selectors
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

READ_BYTES = 64 * 1024  # more than a TLS record, so that no read leaves decrypted bytes behind

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def is_readable(sock: socket.socket, within_seconds: float = 0) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(sock, selectors.EVENT_READ)
        return bool(selector.select(within_seconds))


def shut_down(sock: socket.socket) -> None:
    """Wake the thread that is blocked on a socket, and leave the closing to that thread."""
    # `SSLSocket.shutdown` would drop the TLS layer, and that thread could then write plain text.
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def pump(page: socket.socket, site: socket.socket, *, before_writing: Callable[[], object]) -> None:
    """Copy both ways until a side hangs up. `before_writing` can raise to stop the page's bytes.

    One thread serves both directions, as a TLS socket must not be used by two at once. It never
    blocks on a write: a site that is itself blocked in sending to the page would not read.
    """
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
