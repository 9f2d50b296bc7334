"""What can go wrong with one request, and when."""

from enum import Enum, auto

import attrs


class Timing(Enum):
    BEFORE = auto()  # the server never gets the write
    AFTER = auto()  # the server gets it, and the client never gets the true answer
    LATE = auto()  # the server gets it after the client was told of a failure


class Action(Enum):
    REFUSE = auto()
    RESET = auto()
    CLOSE = auto()
    STATUS = auto()
    BREAK_BODY = auto()
    SILENCE = auto()
    KILL = auto()
    OVERLAP = auto()  # a second worker runs the same job meanwhile


class Sequel(Enum):
    """What goes wrong after the fault itself."""

    OUTAGE = auto()  # each further try meets the same fault
    KEY_IN_USE = auto()  # the next try with the same idempotency key gets a 409
    LOOKUP_MISSES = auto()  # reads find nothing, as the write is still on its way
    NO_COMMIT = auto()  # `run` took the fault for a success, but this time the write is lost
    READS_REJECTED = auto()
    READS_RESET = auto()


@attrs.frozen
class Fault:
    """`name` is part of the text that users pass as `only=`, so it has to stay as it is."""

    name: str
    timing: Timing
    action: Action
    status: int = attrs.field(default=0, kw_only=True)
    has_retry_after: bool = attrs.field(default=False, kw_only=True)
    sequel: Sequel | None = attrs.field(default=None, kw_only=True)
    # A plainer fault, whose case shows whether `run` goes on far enough to meet the sequel.
    probe: "Fault | None" = attrs.field(default=None, kw_only=True)

    @property
    def needs_forks(self) -> bool:
        return self.action in (Action.KILL, Action.OVERLAP)


@attrs.frozen
class Script:
    """The fault of one case, and the request or turn that meets it."""

    target: str
    fault: Fault
    is_optional: bool = False  # a run need not have this target, so the case may miss it
    is_on_read: bool = False

    def __str__(self) -> str:
        return f"{self.target}: {self.fault.name}"
