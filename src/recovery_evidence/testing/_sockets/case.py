"""One case: a new name, at most one fault, and what happened. Each protocol has a subclass."""

import threading
import time
import uuid
from collections.abc import Callable
from enum import Enum, auto

import attrs

from ..._util import bounds
from .faults import Action, Script, Sequel
from .listener import Link, Listener, Silence

# After a check has given up, its connections fail. Most code then ends by itself within this time.
_GRACE_SECONDS = 1.0


class How(Enum):
    RETURNED = auto()
    RAISED = auto()
    KILLED = auto()
    STOPPED = auto()  # it hung or exited, so the check cannot go on


@attrs.frozen
class CallEnd:
    """How one call of `run` ended.

    `text` names an error's type and never quotes it, since a client's errors hold whole URLs.
    """

    how: How
    text: str
    error: BaseException | None = None


class Case:
    """The server's threads and the caller's thread share it."""

    def __init__(self, script: Script | None) -> None:
        # The name is random, because a replay may share its journal with the run that it replays.
        self.name = f"case-{uuid.uuid4().hex[:16]}"
        self.script = script
        self.history: list[str] = []
        self.endings: list[CallEnd] = []
        self.has_fired = False
        self.silence: Silence | None = None  # set if the client did not give up during one
        self.requests = 0
        self.seconds = 0.0  # how long its calls took
        self.has_used_journal = False  # this is not known of a fork

        # What the protocol saw after the fault.
        self.has_outlasted_outage = False
        self.emptied_effect: str | None = None

        # A second delivery begins when the first is set, and sets the other when it has ended.
        self.overlap_begun = threading.Event()
        self.overlap_ended = threading.Event()

        # Either of these ends the whole check.
        self.halt_reason: str | None = None
        self.callers_error: BaseException | None = None

        # These belong to the current call of `run`.
        self.deadline = 0.0
        self.listener: Listener
        self.kill_worker: Callable[[], None]

    # What a protocol supplies.

    def converse(self, link: Link) -> None:
        """Serve one connection, and strike with the fault when its target comes."""
        raise NotImplementedError

    @property
    def connection_gate(self) -> Callable[[], bool] | None:
        """If there is one, it is asked whether to admit each connection that Python makes."""
        return None

    def on_call(self) -> None:
        """The port is listening, and `run` is about to be called."""

    def reaches(self, sequel: Sequel | None) -> bool:
        """Whether `run` went on far enough after the fault to have met this."""
        return False

    @property
    def has_late_write(self) -> bool:
        return False

    def deliver_late_write(self) -> None:
        """The case is ending, so a write that is still on its way arrives."""

    def hint(self) -> str:
        """A sentence on what the protocol saw that may explain a duplicate, or nothing."""
        return ""

    def way_to_exempt(self) -> str:
        """A sentence on how to leave an unimportant effect out of the count, or nothing."""
        return ""

    # What the protocols share.

    @property
    def is_halted(self) -> bool:
        return self.halt_reason is not None or self.callers_error is not None

    @property
    def returns(self) -> int:
        return sum(ending.how is How.RETURNED for ending in self.endings)

    def begin_call(self, listener: Listener, kill_worker: Callable[[], None]) -> None:
        self.listener, self.kill_worker = listener, kill_worker
        self.deadline = time.monotonic() + bounds.MAX_RUN_SECONDS
        listener.listen()
        self.on_call()

    def serve(self, link: Link) -> None:
        try:
            if link.number > bounds.MAX_CASE_REQUESTS:
                self.halt(f"run did not stop within {bounds.MAX_CASE_REQUESTS} connections.")
            if not self.is_halted:
                self.converse(link)
        except BaseException as error:  # from the caller's fake or hooks, such as `pytest.fail`
            self.callers_error = self.callers_error or error
            self._hurry()
        if self.is_halted:
            link.reset()

    def count_request(self, noun: str) -> None:
        self.requests += 1
        if self.requests > bounds.MAX_CASE_REQUESTS:
            self.halt(f"run did not stop within {bounds.MAX_CASE_REQUESTS} {noun}.")

    def halt(self, reason: str) -> None:
        self.halt_reason = self.halt_reason or reason
        self._hurry()

    def _hurry(self) -> None:
        self.deadline = min(self.deadline, time.monotonic() + _GRACE_SECONDS)

    def cut(self, link: Link, action: Action) -> None:
        """End the connection with a reset or with the worker's death."""
        if action is Action.KILL:
            self.kill_worker()
            # A browser outlives its worker by a moment, and would answer a reset with a resend.
            link.wait_for_hang_up(bounds.MAX_SILENCE_SECONDS)
        link.reset()

    def note_outwaited(self, silence: Silence) -> None:
        self.silence = silence
        self.history.append("the client outwaited the silence, and got the answer after all")
