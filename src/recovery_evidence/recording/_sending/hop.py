"""One send of one request. A redirect, an auth flow's next request and a resend are new hops."""

import itertools
from enum import Enum, auto
from threading import Thread

import attrs

from ... import Cause
from ..._util.bounds import MAX_NAME_CHARS
from .._attempt.attempt import Cover
from .request import Identity

_moments = itertools.count()


def next_moment() -> int:
    """Orders the beginnings and the failures of hops, across threads."""
    return next(_moments)


class Sender(Enum):
    """A browser's page makes many writes of its own accord, so the rules are narrower for it."""

    CODE = auto()
    PAGE = auto()
    FORM = auto()  # a page's navigation


@attrs.define(eq=False, kw_only=True)
class Hop:
    identity: Identity
    host: str
    is_write: bool
    sender: Sender
    stops_on_doubt: bool
    thread: Thread | None
    """The thread beside the attempt that sends it, if it is not the attempt's own work."""
    began: int = attrs.field(factory=next_moment)

    is_allowed_repeat: bool = False
    """Earlier hops stood in its way, and a key or a hook has let it go."""
    has_left: bool = False
    """Its first byte was seen, or it was handed to code that may send without our seeing."""
    cover: Cover | None = None
    """The caller's mark that stood when it left, if it has no mark of its own."""
    is_refuted: bool = False
    status: int | None = None
    is_behind_a_restart: bool = False
    """It succeeded, and then an earlier request was sent again after a failure."""
    is_poll: bool = False
    """The same write had succeeded before."""
    failure: Cause | None = None
    failed_at: int = 0
    redirected_write: "Hop | None" = None
    """For a read, the write whose redirect leads to it."""

    @property
    def may_have_acted(self) -> bool:
        is_taken_back = self.is_refuted or (self.cover is not None and self.cover.is_refuted)
        return self.has_left and not is_taken_back

    @property
    def is_in_live_thread(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    def binds(self, later: "Hop") -> bool:
        """A live thread may be a library's worker, whose trouble is no concern of the attempt."""
        return self.thread is later.thread or not self.is_in_live_thread

    @property
    def outcome(self) -> str:
        if self.status is not None:
            return str(self.status)
        return "no answer" if self.has_left else "never sent"

    def __str__(self) -> str:
        """Safe to store and to log, since a path, a query or a header may hold a secret."""
        name = f"{self.identity.method} {self.host}".encode(errors="backslashreplace").decode()
        return f"{name[:MAX_NAME_CHARS]}: {self.outcome}"
