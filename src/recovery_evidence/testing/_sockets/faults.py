"""What can go wrong with one write, and when."""

from enum import Enum, auto

import attrs


class Timing(Enum):
    BEFORE = auto()  # the server never gets the write
    AFTER = auto()  # the server gets it, and the client never gets the true answer
    LATE = auto()  # the server gets it after the client was told of a failure


class Action(Enum):
    REFUSE = auto()
    RESET = auto()
    STATUS = auto()
    BREAK_BODY = auto()
    SILENCE = auto()
    KILL = auto()


@attrs.frozen
class Fault:
    """`name` is part of the text that users pass as `only=`, so it has to stay as it is."""

    name: str
    timing: Timing
    action: Action
    status: int = 0


@attrs.frozen
class Script:
    """The fault of one case, and the write or turn that meets it."""

    target: str
    fault: Fault
    is_optional: bool = False  # one clean run did not have this target, so the case may miss it

    def __str__(self) -> str:
        return f"{self.target}: {self.fault.name}"
