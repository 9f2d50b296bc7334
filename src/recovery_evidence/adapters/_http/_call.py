"""One call of a client, which can still fail once its last hop has been answered."""

from contextvars import ContextVar

from ._hop import Hop


class ClientCall:
    """Goes around the client's auth flow, redirects and response hooks.

    If one of those raises, the caller gets no response, and an SDK takes that for a lost request.
    """

    def __enter__(self) -> None:
        self._last: Hop | None = None
        self._around = _current.get()  # a hook may make a call of its own
        _current.set(self)

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        _current.set(self._around)
        if error is not None and self._last is not None:
            self._last.call_failed(error)

    @staticmethod
    def note(hop: Hop) -> None:
        if (call := _current.get()) is not None:
            call._last, around = hop, call._around
            if around is not None and hop.redirected_from and hop.redirected_from is around._last:
                around._last = hop  # requests follows a redirect by a call inside the first


_current: ContextVar[ClientCall | None] = ContextVar("recovery_evidence.call", default=None)
