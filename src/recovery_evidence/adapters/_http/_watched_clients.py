"""The watcher that stands for every watched client, so that it can be named before any exists."""

import gc
from contextlib import suppress

from typing_extensions import override

from ...recording import Attempt
from ...recording._for_adapters import count_doubt
from ._ledger import Ledger
from ._registry import all_watchers, last_loss
from ._unwatched import find_unwatched_write
from ._watcher import HttpWatcher, logger


class _WatchedClients(HttpWatcher):
    """A watcher that is your promise: every effect goes through some watched client.

    A client is watched once it has been given to an adapter's `watch`, which may happen at any time
    before its first request. So you can name this watcher in a decorator, at import.

    It checks every watched client as that client's own watcher would, and is stricter in two ways:

    - A request that repeats one in doubt is refused under a plain `attempt()` too.
    - A failed attempt is quarantined if its error shows a write through a client that nobody
      watches, or if the process has no watched client at all.

    Example:
        >>> import httpx
        >>> from recovery_evidence.adapters import watched_clients
        >>> from recovery_evidence.adapters.httpx import watch
        >>> from recovery_evidence.recording import MemoryJournal
        >>> journal = MemoryJournal()
        >>> @journal.once(lambda client, order: f"charge-{order}", watched_clients)
        ... def charge(client: httpx.Client, order: int) -> int:
        ...     return client.post("http://localhost/charges").raise_for_status().status_code
        >>> client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(201)))
        >>> _ = watch(client)
        >>> charge(client, 17)
        201
    """

    @override
    def __repr__(self) -> str:
        return "watched_clients"

    @override
    def _enter(self, ledger: Ledger) -> None:
        # An attempt must not keep the list. With attempts that overlap, one of them would always
        # hold each client, and those that are made for a single call would never be freed.
        ledger.has_watched_clients = True
        with suppress(RuntimeError, ValueError):
            _check_every_client(ledger)
            return
        # A client and its watcher refer to each other, so one that the program has dropped stays
        # listed until the collector runs. Such a client must not stop an attempt.
        gc.collect()
        _check_every_client(ledger)

    @override
    def _has_lost_a_hook(self, loss_at_entry: object) -> bool:
        are_installed = all(watcher._is_installed() for watcher in all_watchers())
        return not are_installed or last_loss() is not loss_at_entry

    @override
    def _is_timeout(self, error: BaseException) -> bool:
        return any(watcher._is_timeout(error) for watcher in all_watchers())

    @override
    def _after_failure(
        self, attempt: Attempt, ledger: Ledger, error: BaseException, before: BaseException | None
    ) -> None:
        if name := find_unwatched_write(error, before):
            count_doubt(attempt)
            logger.warning(
                "%r failed with %s from a write through a client that nobody watches, so it may "
                "have acted. Give that client to watch(), or send the write through one that is "
                "watched",
                attempt,
                name,
            )
        elif not ledger.saw_request and not all_watchers():
            count_doubt(attempt)
            logger.warning(
                "%r failed while this process has no watched client, so it may have acted unseen. "
                "Give each client to watch() where it is made",
                attempt,
            )


def _check_every_client(ledger: Ledger) -> None:
    for watcher in all_watchers():
        watcher._enter(ledger)


watched_clients: HttpWatcher = _WatchedClients(None, None, None)
"""The promise that every effect goes through some watched client, whenever that was made."""
