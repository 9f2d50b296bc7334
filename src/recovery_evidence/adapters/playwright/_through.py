"""The `through` argument of `watch`: its checks, and the relay that it gives each attempt."""

from typing import TYPE_CHECKING, Any

from ..._extras import needs_extra
from ...recording import Attempt
from .._http import HttpWatcher
from .._httpx_transfer import may_speak_http2

if TYPE_CHECKING:
    from ._relay import Relay


class Through:
    def __init__(self, watcher: HttpWatcher, manual_marks: bool, options: dict[str, Any]) -> None:
        new_forwarder = watcher._forwarders() if isinstance(watcher, HttpWatcher) else None
        if new_forwarder is None:
            raise TypeError(
                "through: expected the watcher of a sync httpx client, as "
                "`adapters.httpx.watch(httpx.Client())` gives, also for an async browser"
            )
        if may_speak_http2(watcher):
            raise ValueError(
                "through: expected a client without `http2`, as the relay cannot cut an HTTP/2 "
                "stream when its attempt ends, and one silent stream can hold up the others"
            )
        if manual_marks:
            raise ValueError("manual_marks: with `through`, each write is marked for you")
        for name in ("proxy", "client_certificates"):
            if options.get(name) is not None:
                raise ValueError(f"{name}: with `through`, set this on the httpx client")
        # Only the relay needs h11 and trustme, so a program without `through` runs without them.
        with needs_extra("playwright"):
            from ._relay import Relay
        self.watcher = watcher
        self._new_forwarder = new_forwarder
        self._relay_class = Relay

    def start_relay(self, attempt: Attempt) -> "Relay":
        return self._relay_class(attempt, self._new_forwarder())
