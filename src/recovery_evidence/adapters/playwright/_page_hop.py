"""The hop of a browser page's request, which is also in doubt for as long as it is unanswered."""

from collections.abc import Callable, Iterator

from typing_extensions import override

from ... import Cause
from ._hop import Hop
from ._outgoing import Outgoing
from ._watcher import HttpWatcher


class PageHop(Hop):
    """Of a chain of redirects, the last hop ends them all: `end_answered` or `end_in_doubt`."""

    def __init__(
        self,
        watcher: HttpWatcher,
        subject: object,
        request: Outgoing,
        admit_in_turn: "Callable[[PageHop], None]",
        check_wanted: Callable[[], None],
    ) -> None:
        super().__init__(watcher, subject, request)
        self.always_refuses_repeats = True
        self._admit_in_turn = admit_in_turn
        self._check_wanted = check_wanted
        # A caller who gives `repeatable` may want to refuse the repeat of a GET too.
        can_be_refused = request.is_write or watcher._settings.repeatable is not None
        self._is_held_until_answered = self._attempt is not None and can_be_refused

    @override
    def admit(self) -> None:
        # This runs again just before the mark, so a request that is abandoned by then leaves none.
        self._check_wanted()
        if self._is_held_until_answered and not self._is_admitted:
            self._admit_in_turn(self)
        else:
            super().admit()

    def meets_a_doubt(self) -> bool:
        stops = self.watcher._settings.stop_on_doubt
        ledger = self._ledger
        return bool(ledger.find_repeated(self.request) or ledger.find_stopping_doubt(stops=stops))

    def admit_as_unanswered(self) -> None:
        # The requests that were redirected to this one wait for its answer, so they cannot bar it.
        self.end_answered()
        try:
            super().admit()
        finally:
            for hop in self._held_hops():
                stops = hop.watcher._settings.stop_on_doubt
                hop._ledger.note_unanswered(hop, hop.request, stops=stops)

    def follows_a_write(self) -> bool:
        """Whether this request, or one that was redirected to it, may have acted."""
        return any(hop.may_have_acted for hop in (self, *self._redirects()))

    def mark_again(self) -> None:
        if self._attempt is not None:
            self._attempt.begin_effect()

    def doubt_with_redirects(self, failure: Cause) -> None:
        for hop in (self, *self._redirects()):
            hop._doubt(failure)

    def end_in_doubt(self, failure: Cause | BaseException) -> None:
        self.failed(failure)
        self.end_answered()

    def end_answered(self) -> None:
        """From now on, only a failure keeps this request and those that led to it in doubt."""
        for hop in self._held_hops():
            hop._ledger.forget_unanswered(hop)

    def _held_hops(self) -> "Iterator[PageHop]":
        for hop in (self, *self._redirects()):
            if isinstance(hop, PageHop) and hop._is_held_until_answered:
                yield hop
