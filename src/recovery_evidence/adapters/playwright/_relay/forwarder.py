"""Lets the requests of one browser context into their attempt, and logs why one failed."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import h11

from ...._util.bounds import MAX_BODY_WAIT_SECONDS, MAX_LOGGED_REASONS
from ....recording import Attempt, AttemptSealedError
from ....recording._internal import Identity, Request, library_of, make_request, place_of, rules_of
from .page_exchange import PageExchange
from .transfer import RawHeaders, Transfer

PROBE_URL = "http://relay.invalid/"  # a page that asks for it shows that it reaches the relay

# No page can send this combination. It marks what Chromium asks its maker, as for autofill.
_FROM_CHROMIUM = {"sec-fetch-site": "none", "sec-fetch-mode": "no-cors", "sec-fetch-dest": "empty"}

logger = logging.getLogger("recovery_evidence")


class Forwarder:
    def __init__(self, attempt: Attempt, client: Any) -> None:
        self.attempt = attempt
        self._client = client
        self._changed = threading.Condition()  # guards all that follows
        self._open: set[PageExchange] = set()
        self._logged: set[str] = set()
        self._is_closed = False

    @contextmanager
    def forward(
        self, method: str, url: str, headers: RawHeaders, body: bytes | Iterator[bytes]
    ) -> Iterator[Transfer]:
        """Raises if the request must not go. An error in the block is the request's failure."""
        request = make_request(method, url, headers, body)
        if url == PROBE_URL or _FROM_CHROMIUM.items() <= request.headers.items():
            raise ConnectionAbortedError("this request is no part of the attempt's work")
        exchange = None
        try:
            # httpx frames the body by itself, unless the page has given its length.
            headers = [each for each in headers if each[0].lower() != b"transfer-encoding"]
            outgoing = library_of(self._client).Request(method, url, headers=headers, content=body)
            exchange = self._admit(request, outgoing)
            with exchange, closing(Transfer(self._client, outgoing, exchange)) as transfer:
                yield transfer
        except Exception as error:
            if not (isinstance(error, ConnectionError) or (exchange and exchange.is_abandoned)):
                self._log(_explain(error))
            raise
        finally:
            with self._changed:
                self._open.discard(exchange)
                self._changed.notify_all()

    def _admit(self, request: Request, outgoing: object) -> PageExchange:
        identity = Identity.of(request)
        with self._changed:
            # A script that has only the head of a success may go on, and make that write again.
            self._changed.wait_for(lambda: not self._is_in_body(identity), MAX_BODY_WAIT_SECONDS)
        if self._is_closed:
            raise ConnectionAbortedError("the attempt is ending")
        place, rules = place_of(self.attempt), rules_of(self._client)
        exchange = PageExchange(place, request, client=rules, subject=outgoing, identity=identity)
        with self._changed:
            self._open.add(exchange)
            if self._is_closed:
                exchange.cut()
        return exchange

    def _is_in_body(self, identity: Identity) -> bool:
        hops = [each.hop for each in self._open if each.held_success]
        return any(hop and hop.is_write and hop.identity == identity for hop in hops)

    def close(self) -> None:
        """Cut every request. One that has not been marked yet is dropped, unsent."""
        with self._changed:
            self._is_closed = True
            for exchange in self._open:
                exchange.cut()

    def is_sending(self) -> bool:
        return any(each.hop and each.hop.may_have_acted for each in self._open.copy())

    def _log(self, reason: str) -> None:
        if reason not in self._logged and len(self._logged) < MAX_LOGGED_REASONS:
            self._logged.add(reason)
            logger.warning("A request of a browser page failed: %s", reason)


def _explain(error: BaseException) -> str:
    """The page only sees a closed connection. Others' messages may hold a URL, so we omit them."""
    if isinstance(error, AttemptSealedError):
        return str(error)
    root = error
    while root.__context__ is not None and not isinstance(root, h11.RemoteProtocolError):
        root = root.__context__
    if isinstance(root, h11.RemoteProtocolError):  # its own words come before what it quotes
        return "the answer is not valid HTTP/1.1: " + re.split("[:('\"]", str(root))[0].strip()
    name, root_name = type(error).__name__, type(root).__name__
    return name if name == root_name else f"{name} ({root_name})"
