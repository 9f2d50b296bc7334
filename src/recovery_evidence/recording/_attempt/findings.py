"""What an attempt has learnt so far, from which its end is made. Only its `Owner` changes this.

An exception can arrive at any line. So flags only move one way, and marks and lowered facts are
sets: adding to one or discarding from one needs no lock, and can be repeated.
"""

from functools import reduce

import attrs

from ... import Cause, CleanupFacts, InterruptionKind, TerminalCategory
from ..._util.bounds import MAX_STANDING_MARKS
from .._core.model import ALL_FACTS, Ending, Receipt, intersect

IRREFUTABLE_MARK = object()  # stands for a receipt, and for the marks past the bound


@attrs.define(kw_only=True)
class Findings:
    marks: set[object] = attrs.field(factory=set)
    weak_marks: set[object] = attrs.field(factory=set)
    """For writes that the caller did not mark. They forbid a retry, but prove no success."""
    has_unmarked_effect: bool = False
    """Like a weak mark that nothing can refute."""
    has_receipt: bool = False

    was_reference_read: bool = False
    escapes_void: bool = False
    """Some effect cannot have carried the reference."""

    lowered_facts: set[CleanupFacts] = attrs.field(factory=set)
    unstored_facts: set[CleanupFacts] = attrs.field(factory=set)
    """Those that were lowered under a lease, until the journal has them."""

    kind: InterruptionKind | None = None
    category: TerminalCategory | None = None
    hidden_failure: Cause | None = None
    """A request's failure that the block caught, and that led to a refusal."""
    has_returned: bool = False
    result: Receipt | None = None

    @property
    def is_voidable(self) -> bool:
        return self.was_reference_read and not self.escapes_void

    def add_mark(self, mark: object, *, is_weak: bool) -> None:
        marks = self.weak_marks if is_weak else self.marks
        marks.add(mark if len(marks) < MAX_STANDING_MARKS else IRREFUTABLE_MARK)

    def ending(self, *, raised: bool, kind: InterruptionKind, causes: tuple[Cause, ...]) -> Ending:
        return Ending(
            raised=raised,
            mark_stands=bool(self.marks),
            cleanup=reduce(intersect, self.lowered_facts.copy(), ALL_FACTS),
            kind=self.kind or kind,
            causes=causes if self.hidden_failure is None else (self.hidden_failure, *causes),
            unmarked_effect=self.has_unmarked_effect or bool(self.weak_marks),
            voidable=self.is_voidable,
            never_read_reference=not self.was_reference_read,
            returned=self.has_returned,
            result=self.result,
            category=self.category,
        )
