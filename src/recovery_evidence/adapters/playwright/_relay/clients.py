"""Which httpx client sends for a relay: the one behind `through`, or one of our own."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import httpx

from ...._util.bounds import MAX_SITE_WAIT_SECONDS
from ....recording._internal import library_of
from ..._http import HttpWatcher, watched_clients


class Clients:
    def __init__(self, through: HttpWatcher | None, context_options: dict[str, Any]) -> None:
        for name in ("proxy", "client_certificates"):
            if context_options.get(name) is not None:
                raise ValueError(f"{name}: set this on an httpx client, and pass it as `through`")
        self.watcher = watched_clients if through is None else through
        self._given = None if through is None else _client_of(through)
        if through is None:  # loading the certificates is too slow to repeat for each attempt
            verify = not context_options.get("ignore_https_errors")
            self._tls = httpx.create_ssl_context(verify=verify)

    def open(self) -> AbstractContextManager[Any]:
        """Our own client serves one attempt, and closes with it. The caller's stays open."""
        if self._given is not None:
            return nullcontext(self._given)
        limits = httpx.Limits(max_connections=None)  # the relay has its own bound
        return httpx.Client(verify=self._tls, timeout=MAX_SITE_WAIT_SECONDS, limits=limits)


def _client_of(through: object) -> Any:
    client: Any = through._client if isinstance(through, HttpWatcher) else None
    library = library_of(client)
    if library is None or not isinstance(client, library.Client):
        raise TypeError(
            "through: expected the watcher of a sync httpx client, as "
            "`adapters.httpx.watch(httpx.Client())` gives, also for an async browser"
        )
    pools = [getattr(each, "_pool", None) for each in (client._transport, *client._mounts.values())]
    if any(getattr(pool, "_http2", False) for pool in pools):
        raise ValueError(
            "through: expected a client without `http2`, as the relay cannot cut an HTTP/2 "
            "stream when its attempt ends, and one silent stream can hold up the others"
        )
    return client
