"""What a journal needs from its storage: reads, and one compare-and-swap."""

import os
from collections.abc import Collection, Iterator
from enum import Enum
from typing import NamedTuple, Protocol

from .._core.model import Event, OperationState, Record, Stored, StoredEvent

REENTERED = "the journal was used from a signal handler or finalizer in the middle of a step"

# To size a page, each event is taken to be this long, and to repeat the receipt and the evidence.
USUAL_EVENT_BYTES = 1024


class Mode(Enum):
    """The condition of a whole durable journal. The values are stored."""

    LIVE = 0
    RESTORED = 1
    """It came back from a backup. Unknown names read as `MAYBE_LOST` until it is released."""
    RESTORING = 2
    """A restore is under way. Unknown names read likewise, and only `restored` steps are taken."""
    RETIRED = 3
    """It is the source of a move. It takes no step, ever again."""
    FILLING = 4
    """It is the target of a move, and takes no step until it is whole."""


OPEN_MODES = (Mode.LIVE, Mode.RESTORED)

WHY_CLOSED = {
    Mode.RESTORING: "its restore has not finished; if that was cut short, run it again",
    Mode.RETIRED: "it is retired; use the journal that `copy` moved it into",
    Mode.FILLING: "the copy into it has not finished; if that was cut short, run it again",
}


class Standing(NamedTuple):
    """The condition of a whole journal, as one read found it."""

    mode: Mode
    copy_id: str | None
    """Names its latest move, so that the source and the target can recognize each other."""
    last_name: str | None
    """The greatest name in it, or None if it has no operation."""
    fault: str | None = None
    """Why it takes no write in any mode, as after a failover."""

    @property
    def why_closed(self) -> str | None:
        return self.fault or WHY_CLOSED.get(self.mode)

    @property
    def awaits_release(self) -> bool:
        return self.mode is Mode.RESTORED

    def allows(self, before: "Standing", mode: Mode, copy_id: str | None) -> bool:
        """Whether it may take this mode and id, from a caller that last saw it as `before`."""
        if self[:2] == (mode, copy_id):  # the change was made, but its reply was lost
            return True
        return self[:2] == before[:2] and (mode is not Mode.FILLING or self.last_name is None)


class Entry(NamedTuple):
    name: str
    stored: Stored
    events: list[StoredEvent]


def takes_step(mode: Mode, event: Event) -> bool:
    return mode in OPEN_MODES or (mode is Mode.RESTORING and event.name == "restored")


class Store(Protocol):
    """Keeps records and their events. Every fault leaves as a `JournalError`.

    A store is called from many threads, survives a fork, and stays usable when an exception is
    raised into it at any line. Only the recorder calls it.
    """

    @property
    def location(self) -> str:
        """Tells this store from any other, and holds no secret."""

    @property
    def threads(self) -> int:
        """How many threads should make its calls for async code. 0 if no call ever waits."""

    def read(self, name: str) -> Stored:
        """One atomic read. An unknown name has the record `NEW` or `MAYBE_LOST`, and no steps."""

    def swap(
        self, name: str, before: Stored, record: Record, event: Event, synced: bool
    ) -> Stored | None:
        """Store the record and its event together, if `before` is current. Otherwise give None.

        `before` may be a guess. A synced write, and every write before it, survives a power cut.
        """

    def confirm(self, name: str, stored: Stored) -> bool:
        """Whether `stored` is current. True also says that its mark would survive a power cut."""

    def events(self, name: str) -> list[StoredEvent]:
        """Oldest first."""

    def scan(
        self, state: OperationState | None, start: str = ""
    ) -> Iterator[tuple[str, str | None]]:
        """Each known name from `start` on, in order, with its intent."""

    def counts(self) -> dict[OperationState, int]:
        """A state that no operation has may be left out."""

    def prune(self, age_seconds: float, forget: bool) -> int:
        """Empty or forget the completed operations that last changed that long ago, and count them.

        An emptied one has a new step id, and no steps, receipt or evidence.
        """

    def close(self) -> None:
        """Let go of what it holds open. A later call opens it again."""


class DurableStore(Store, Protocol):
    def change_mode(self, mode: Mode, allowed: Collection[Mode]) -> None:
        """A synced write, which is refused unless the present mode is an allowed one.

        Every write that the old mode let in has ended by the time that this returns.
        """

    def page(self, state: OperationState | None, start: str, histories: bool) -> list[Entry]:
        """The next operations from the name `start` on, in order. Empty only if there are none.

        It ends at `MAX_BATCH_ROWS`, or with the entry that takes it past `MAX_BATCH_BYTES`.
        Events are left out unless `histories` is true.
        """

    def standing(self) -> Standing: ...

    def swap_standing(self, before: Standing, mode: Mode, copy_id: str | None) -> bool:
        """Like `change_mode`. False, with no change, unless the present standing allows it."""

    def fill(self, copy_id: str | None, entries: list[Entry]) -> bool:
        """Store another journal's entries as they are, in one synced write.

        False, with no change, unless it is FILLING under this id. A name may come a second time.
        """


def new_step_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1  # 63 bits, the most that SQL's integers hold


def stamp(
    before: Stored,
    record: Record,
    event: Event,
    step_id: int,
    now: float,
    seen_synced: bool = False,
) -> Stored:
    """What a swap gives back."""
    claimed_at = now if event.name == "started" else before.claimed_at
    return Stored(record, before.steps + 1, step_id, claimed_at, now, now, seen_synced)
