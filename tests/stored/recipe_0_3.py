"""The program with which releases 0.2.0 and 0.3.0 wrote the stored files `journal-0.3.*`.

`make_0_3.py` runs it under their source, so it imports nothing from the tests. The tests use its
functions to replay those results, and its `read_all` to compare with what 0.3.0 itself read.
"""

import contextvars
import json
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pydantic

from recovery_evidence import CleanupFacts, InterruptionKind, intent_digest, wire
from recovery_evidence.recording import _process, manual, open_journal

CARD_A, CARD_B = intent_digest(b"card A"), intent_digest(b"card B")
CLEAN = CleanupFacts(context_closed=True, resources_reclaimed=True, evidence_finalized=True)
SHORT_SECONDS = 0.05
OPEN_GATES = []  # kept, so that their attempts stay open


class Paid(pydantic.BaseModel):
    id: str


class Refunded(pydantic.BaseModel):
    id: str


@dataclass
class Charge:
    id: str
    cents: int


@dataclass
class Decline:
    reason: str


# For each name, its function's return type and its result.
RESULTS = {
    "text-17": (str, "17"),
    "text-in-quotes": (str, '"ch_1"'),
    "number-17": (int, 17),
    "any-text-17": (Any, "17"),
    "nothing": (None, None),
    "dataclass": (Charge, Charge("ch_1", 500)),
    "union-of-dataclasses": (Charge | Decline, Decline("no funds")),
    "union-named-member": (Paid | Refunded, Refunded(id="re_1")),
    "union-plain-member": (Paid | None, Paid(id="ch_1")),
    "union-with-timedelta": (timedelta | str, timedelta(seconds=90)),
    "corrected": (Charge, Charge("ch_2", 900)),
    "corrected-text": (str, "17"),
    "resolved": (int, 17),
}


def call(journal, name, work):
    def function():
        return work()

    function.__annotations__ = {"return": RESULTS[name][0]}
    function.__qualname__ = name
    return journal.once(lambda: name)(function)()


def read_all(journal):
    """All that the public names tell of each operation, as JSON values."""

    def text(value):
        return wire.dumps(value) if hasattr(value, "cleanup") else str(value)

    def line(value, fields):
        return " | ".join(text(getattr(value, field)) for field in fields.split())

    current = "state revision attempt reference marked receipt evidence host pid changed_at"
    return {
        each.name: [
            line(each.snapshot(), current + " lease_ends_at"),
            *(
                line(attempt, "id host pid started_at ended_at category")
                for attempt in each.history
            ),
            *(
                line(note, "event at text evidence")
                for attempt in each.history
                for note in attempt.notes
            ),
        ]
        for each in journal.operations()
    }


def begin(operation, lease=None):
    """A live owner that has read its reference and has marked. Gives it, and a way to fail it."""
    context, gate = contextvars.Context(), operation.attempt(manual, lease=lease)
    attempt = context.run(gate.__enter__)
    assert attempt.reference
    attempt.begin_effect()
    OPEN_GATES.append(gate)
    return attempt, lambda: context.run(gate.__exit__, OSError, OSError(), None)


def expire(operation):
    attempt, fail = begin(operation, SHORT_SECONDS)
    time.sleep(SHORT_SECONDS)
    operation.reconcile()
    return attempt, fail


def ask_void(operation, *, answer):
    operation.reconcile(lambda _: None, void=lambda _: answer)


def decline(operation):
    _, fail = begin(operation)
    fail()
    ask_void(operation, answer=True)


def write_as_0_2(journal):
    attempt, _ = expire(operation := journal.operation("receipt-after-void-by-0.2"))
    ask_void(operation, answer=True)
    attempt.set_receipt("only accepted")
    expire(journal.operation("expired-by-0.2"))


def write_as_0_3(journal):
    with journal.operation("pruned").attempt():
        pass
    journal.prune(timedelta(0))

    begin(resolved := journal.operation("resolved"))[1]()
    resolved.resolve(attempt=1, committed=True, note="seen", receipt="17")
    for name, text in [("corrected", '{"id": "ch_2", "cents": 900}'), ("corrected-text", "17")]:
        with journal.operation(name).attempt() as attempt:
            attempt.set_receipt("wrong")
        journal.operation(name).correct_receipt(text, note="a typo")
    for name, (_, result) in RESULTS.items():
        assert call(journal, name, lambda result=result: result) == result

    def amended(name):
        decline(journal.operation(name, intent=CARD_A))
        return journal.operation(name, intent=CARD_B, amendable=True)

    begin(amended("amended-running"))
    begin(amended("amended-failed"))[1]()
    decline(amended("amended-ready"))
    expire(amended("amended-expired"))
    expire(operation := amended("amended-announced"))
    ask_void(operation, answer=False)
    with amended("amended-completed").attempt() as attempt:
        attempt.set_receipt("ch_b")

    begin(journal.operation("failed"))[1]()
    expire(journal.operation("expired"))
    for name, answer in [("announced", False), ("voided", True)]:
        expire(operation := journal.operation(name))
        ask_void(operation, answer=answer)
    expire(journal.operation("own-receipt"))[0].set_receipt("ch_1")
    with suppress(OSError), journal.operation("no-reference").attempt():
        raise OSError
    journal.operation("withdrawn").withdraw()

    # The first attempt reports a commit, after the second one's reference may have been voided.
    first, _ = begin(operation := journal.operation("earlier-commit"))
    operation.recover(attempt=1, kind=InterruptionKind.PROCESS_EXIT, cleanup=CLEAN, note="gone")
    operation.resolve(attempt=1, committed=False, note="a mistake")
    expire(operation)
    ask_void(operation, answer=False)
    first.set_receipt("ch_1")


if __name__ == "__main__":
    release, location, options = sys.argv[1:]
    _process.host, _process.pid = "worker-1", 4242
    with open_journal(location, **json.loads(options)) as journal:
        {"0.2.0": write_as_0_2, "0.3.0": write_as_0_3}[release](journal)
        print(json.dumps(read_all(journal), indent=1))
