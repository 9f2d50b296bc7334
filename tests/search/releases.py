"""The state machine and the row encoding of this checkout, and those of release 0.2.0."""

import importlib
import importlib.util
import math
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.support.released import extract_source

NAME = "op"
# An intent's letter also serves as the text of each receipt and result that is made for it.
DIGESTS = {intent: "sha256:" + intent.lower() * 64 for intent in "AB"}


class Release:
    """Each step that the explorer takes, with plain values for arguments.

    An `owner` is an attempt's token, its number, its intent and whether it has a lease.
    """

    def __init__(self, package):
        self.domain = importlib.import_module(package)
        self.machine, self.model, self.syncing, self.rows, errors = (
            importlib.import_module(f"{package}.recording.{module}")
            for module in (
                "_core.machine",
                "_core.model",
                "_core.syncing",
                "_stores.rows",
                "_errors",
            )
        )
        self.refusals = errors.AttemptRefusedError, errors.StateConflictError
        self.already_completed = errors.AlreadyCompletedError

    def encode(self, record):
        return tuple(self.rows.from_stored(NAME, self.model.Stored(record)).items())

    def decode(self, row):
        return self.machine.NEW if row is None else self.rows.to_stored(dict(row), 0.0).record

    def claim(self, token, number, intent, has_lease):
        lease = 1.0 if has_lease else None
        return self.model.Claim(NAME, number, None, DIGESTS[intent], token, lease_seconds=lease)

    def facts(self, clean):
        return self.domain.CleanupFacts(
            context_closed=True, resources_reclaimed=clean, evidence_finalized=True
        )

    def ending(self, intent, raised, mark_stands, clean, voidable, returned):
        known = raised, mark_stands, self.facts(clean), self.domain.InterruptionKind.ERROR
        result = intent if returned else None
        return self.model.Ending(*known, voidable=voidable, returned=returned, result=result)

    # Steps.

    def start(self, record, owner, amendable):
        options = {"amendable": True} if amendable else {}  # release 0.2.0 has no such argument
        return self.machine.start(record, self.claim(*owner), 0, **options)

    def mark(self, record, owner, voidable):
        return self.machine.mark(record, self.claim(*owner), voidable)

    def count_mark(self, record, owner):
        return self.machine.count_mark(record, self.claim(*owner))

    def set_receipt(self, record, owner):
        return self.machine.set_receipt(record, self.claim(*owner), owner[2])

    def lower_facts(self, record, owner):
        return self.machine.lower_facts(record, self.claim(*owner), self.facts(False))

    def end(self, record, owner, *known):
        return self.machine.end(record, self.claim(*owner), self.ending(owner[2], *known))

    def expire(self, record):
        return self.machine.expire(record, math.inf)

    def complete_by_receipt(self, record):
        return self.machine.complete_by_receipt(record)

    def announce_void(self, record):
        return self.machine.announce_void(record)

    def take_answer(self, record, receipt, voided):
        return self.machine.take_answer(record, receipt is not None, receipt, voided)

    def recover(self, record, number, kind, clean):
        kind = self.domain.InterruptionKind[kind]
        return self.machine.recover(record, NAME, number, kind, self.facts(clean), "")

    def resolve(self, record, number, committed, clean):
        cleanup = self.facts(True) if clean else None
        return self.machine.resolve(record, NAME, number, committed, "", cleanup, None)

    def correct_receipt(self, record, intent):
        return self.machine.correct_receipt(record, NAME, intent, "")

    def withdraw(self, record):
        return self.machine.withdraw(record, NAME)

    def restore(self, record):
        return self.machine.restore(record)

    # Questions, which write nothing.

    def holds(self, record, owner):
        return self.machine.holds(record, self.claim(*owner))

    def may_void(self, record):
        return self.machine.may_void(record)

    def has_intent(self, record, intent):
        return self.machine.has_intent(record, DIGESTS[intent])

    def overrules(self, record, owner, *known):
        return self.machine.overrules(record, self.claim(*owner), self.ending(owner[2], *known))

    def replayed(self, record, owner, amendable):
        """The stored result that a call gets in place of an attempt, if any."""
        try:
            self.start(record, owner, amendable)
        except self.already_completed as refusal:
            return refusal.receipt
        except self.refusals:
            pass
        return None


def current():
    return Release("recovery_evidence")


@cache
def released():
    """Release 0.2.0, read from git and imported beside this checkout under another name."""
    package = "recovery_evidence_0_2"
    with tempfile.TemporaryDirectory() as folder:
        path = extract_source(Path(folder)) / "recovery_evidence" / "__init__.py"
        spec = importlib.util.spec_from_file_location(package, path)
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
        return Release(package)
