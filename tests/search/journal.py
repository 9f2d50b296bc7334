"""The explorer's journal: the real machine's steps, on records that have been through a row."""

import collections
import math
from functools import cache

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptRefusedError,
    StateConflictError,
)
from recovery_evidence.recording._core import machine, syncing
from recovery_evidence.recording._core.model import Claim, Ending, Receipt, Stored
from recovery_evidence.recording._reconcile import Question
from recovery_evidence.recording._storage import rows
from tests.support import CLEAN, LEAKY

NAME = "op"
# A call is known by a letter. "a" has the content of "A", but names no intent.
DIGESTS = {"A": "sha256:" + "a" * 64, "B": "sha256:" + "b" * 64, "a": None}
REFUSALS = AttemptRefusedError, StateConflictError


def content_of(call):
    """It also serves as the text of each receipt and result that is made for that call."""
    return call.upper()


def claim(token, number, call, has_lease):
    """An `owner`, as the steps take it, is a tuple of these arguments."""
    lease = 1.0 if has_lease else None
    return Claim(
        operation=NAME,
        number=number,
        scope=None,
        intent=DIGESTS[call],
        token=token,
        lease_seconds=lease,
    )


def ending(owner, raised, mark_stands, clean, voidable, returned):
    return Ending(
        raised=raised,
        mark_stands=mark_stands,
        cleanup=CLEAN if clean else LEAKY,
        kind=InterruptionKind.ERROR,
        voidable=voidable,
        returned=returned,
        result=Receipt(content_of(owner[2])) if returned else None,
    )


def question(call):
    return Question(NAME, DIGESTS[call], find=print, void=print, as_receipt=Receipt)


def start(record, owner, amendable):
    return machine.start(record, claim(*owner), 0, amendable=amendable)


def replayed(record, owner, amendable):
    """The stored result that a call gets in place of an attempt, if any."""
    try:
        start(record, owner, amendable)
    except REFUSALS as refusal:
        return refusal.receipt if isinstance(refusal, AlreadyCompletedError) else None
    return None


def take_answer(record, text, voided):
    return machine.take_answer(
        record, found=bool(text), receipt=text and Receipt(text), voided=voided
    )


def resolve(record, number, committed, clean):
    cleanup = CLEAN if clean else None
    return machine.resolve(
        record, NAME, number, committed=committed, note="", cleanup=cleanup, receipt=None
    )


def recover(record, number, kind, clean):
    return machine.recover(
        record, NAME, number, InterruptionKind[kind], CLEAN if clean else LEAKY, ""
    )


# These take plain values, which can be hashed. Each looks its function up when it is called, since
# a test may have taken a guard out of it.
STEPS = {
    "start": start,
    "mark": lambda record, owner, voidable: machine.mark(record, claim(*owner), voidable=voidable),
    "count_mark": lambda record, owner: machine.count_mark(record, claim(*owner)),
    "set_receipt": lambda record, owner: machine.set_receipt(
        record, claim(*owner), content_of(owner[2])
    ),
    "lower_facts": lambda record, owner: machine.lower_facts(record, claim(*owner), LEAKY),
    "end": lambda record, owner, *known: machine.end(record, claim(*owner), ending(owner, *known)),
    "expire": lambda record: machine.expire(record, math.inf),
    "complete_by_receipt": lambda record: machine.complete_by_receipt(record),
    "announce_void": lambda record: machine.announce_void(record),
    "take_answer": take_answer,
    "recover": recover,
    "resolve": resolve,
    "correct_receipt": lambda record, text: machine.correct_receipt(record, NAME, text, ""),
    "withdraw": lambda record: machine.withdraw(record, NAME),
    "restore": lambda record: machine.restore(record),
}
QUESTIONS = {
    "holds": lambda record, owner: machine.holds(record, claim(*owner)),
    "is_voidable": lambda record: machine.may_void(record),
    "may_find": lambda record, call: question(call).may_find(record),
    "may_void": lambda record, call: question(call).may_void(record),
    "overrules": lambda record, owner, *known: machine.overrules(
        record, claim(*owner), ending(owner, *known)
    ),
    "replayed": replayed,
}


class Journal:
    """Every record that was ever written, each known by its index. Index 0 is an unknown name."""

    def __init__(self):
        self.records = [machine.NEW]
        self.indexes = {}
        self.unreadable = set()  # the records that do not come back from their row
        self.transitions = collections.defaultdict(set)  # event names, for each pair of states
        self.events = collections.defaultdict(set)  # event names, for each pair of indexes
        self.step, self.ask = cache(self.step), cache(self.ask)

    def ask(self, index, name, *arguments):
        return QUESTIONS[name](self.records[index], *arguments)

    def step(self, index, name, *arguments):
        """None for a refusal. Otherwise the next index, and if it was written, whether synced."""
        before = self.records[index]
        try:
            after, event = STEPS[name](before, *arguments)
        except REFUSALS:
            return None
        if event is None:
            return index, None
        if after.state is not before.state:
            self.transitions[before.state, after.state].add(event.name)
        stored = self.store(after)
        self.events[index, stored].add(event.name)
        # A restore shuts the journal until a synced write of its own.
        return stored, name == "restore" or syncing.must_sync(before, event)

    def store(self, record):
        if record not in self.indexes:
            self.indexes[record] = len(self.records)
            self.records.append(record)
            if not survives_its_row(record):
                self.unreadable.add(self.indexes[record])
        return self.indexes[record]


def survives_its_row(record):
    try:
        return rows.to_stored(rows.from_stored(NAME, Stored(record)), 0.0).record == record
    except rows.DAMAGE:
        return False
