"""Both journals beside a small model, written from the contract and sharing no code with them."""

import tempfile
from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import (
    AttemptRefusedError,
    MemoryJournal,
    SqliteJournal,
    StateConflictError,
)
from tests.support import CLEAN, LEAKY
from tests.support.journals import Worker, events, recover, resolve

REFUSED = "refused"
OWNERS = st.integers(0, 3)
LAG = st.sampled_from([0, 0, 0, 1])  # how stale a supervisor's or operator's view is


class Model:
    def __init__(self):
        self.state, self.number, self.receipt = "ready", 0, None
        self.marked = self.happened = False
        self.clean = True

    def holds(self, owner):
        return (self.state, self.number) == ("running", owner.number)

    def settle(self, marked, clean):
        self.state, self.clean = "ready" if clean and not marked else "quarantined", clean

    def late(self, *, happened, clean):
        self.happened |= happened
        if self.state not in ("completed", "withdrawn"):
            self.settle(True, clean and self.clean and self.state != "running")

    def start(self):
        if self.state != "ready":
            return REFUSED
        self.state, self.number, self.marked = "running", self.number + 1, False
        return None

    def mark(self, owner):
        if not self.holds(owner):
            return REFUSED
        self.marked = True
        owner.marks += 1
        return None

    def set_receipt(self, owner, text):
        owner.marks += 1
        if self.holds(owner):
            self.marked, self.happened, self.receipt = True, True, text
        elif self.state != "completed":
            self.receipt = self.receipt or text
            self.late(happened=True, clean=False)

    def end(self, owner, fails, clean):
        succeeded = owner.marks > 0 and not fails
        if not self.holds(owner):
            if owner.marks or not clean:
                self.late(happened=succeeded, clean=clean)
        elif succeeded:
            self.state = "completed"
        else:
            self.settle(owner.marks > 0, clean)

    def recover(self, number, known, clean):
        if (self.state, self.number) != ("running", number):
            return REFUSED
        return self.settle(self.marked, clean and known)

    def resolve(self, number, committed, clean):
        if (self.state, self.number) != ("quarantined", number) or (
            self.happened and not committed
        ):
            return REFUSED
        if committed:
            self.state = "completed"
            return None
        return self.settle(False, self.clean if clean is None else clean)

    def withdraw(self):
        if self.state == "completed":
            return REFUSED
        self.state = "withdrawn"
        return None


class Journals(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.journals = [MemoryJournal(), SqliteJournal(f"{self.folder.name}/journal.db")]
        self.count = 0
        self.next_operation()

    def teardown(self):
        self.journals[1].close()
        self.folder.cleanup()

    def agree(self, expected, call, subjects=None):
        results = []
        for subject in subjects or self.operations:
            try:
                results.append(call(subject))
            except (AttemptRefusedError, StateConflictError):
                results.append(REFUSED)
        assert [result == REFUSED for result in results] == [expected == REFUSED] * 2
        return results

    def owner(self, index):
        return self.owners[index % len(self.owners)]

    @precondition(lambda self: self.model.state in ("completed", "withdrawn"))
    @rule()
    def next_operation(self):
        self.count += 1
        self.model, self.owners = Model(), []
        self.operations = [journal.operation(str(self.count)) for journal in self.journals]

    @rule()
    def start(self):
        workers = self.agree(self.model.start(), Worker)
        if REFUSED not in workers:
            owner = SimpleNamespace(number=self.model.number, marks=0, workers=workers, open=[])
            self.owners.append(owner)

    @precondition(lambda self: self.owners)
    @rule(index=OWNERS)
    def mark(self, index):
        owner = self.owner(index)
        marks = self.agree(
            self.model.mark(owner), lambda w: w.attempt.begin_effect(), owner.workers
        )
        if REFUSED not in marks:
            owner.open.append(marks)

    @precondition(lambda self: any(owner.open for owner in self.owners))
    @rule()
    def refute(self):
        owner = next(owner for owner in self.owners if owner.open)
        owner.marks -= 1
        self.agree(None, lambda mark: mark.refute(), owner.open.pop())

    @precondition(lambda self: self.owners)
    @rule(index=OWNERS, text=st.sampled_from("ab"))
    def set_receipt(self, index, text):
        owner = self.owner(index)
        expected = self.model.set_receipt(owner, text)
        self.agree(expected, lambda worker: worker.attempt.set_receipt(text), owner.workers)

    @precondition(lambda self: self.owners)
    @rule(index=OWNERS, fails=st.booleans(), clean=st.booleans())
    def end(self, index, fails, clean):
        owner = self.owners.pop(index % len(self.owners))
        held = self.model.holds(owner)
        self.model.end(owner, fails, clean)
        for journal, worker in zip(self.journals, owner.workers, strict=True):
            error = OSError()
            worker.attempt.report(cleanup=CLEAN if clean else LEAKY)
            worker.end(error if fails else None)
            if held:
                assert journal.retry_if()(error) is (fails and self.model.state == "ready")

    @rule(lag=LAG, known=st.booleans(), clean=st.booleans())
    def recover(self, lag, known, clean):
        number = max(1, self.model.number - lag)
        kind = InterruptionKind.PROCESS_EXIT if known else InterruptionKind.UNKNOWN
        expected = self.model.recover(number, known, clean)
        self.agree(expected, lambda op: recover(op, number, kind, CLEAN if clean else LEAKY))

    @rule(
        lag=LAG,
        committed=st.sampled_from([False, False, True]),
        clean=st.sampled_from([True, None, False]),
    )
    def resolve(self, lag, committed, clean):
        number = max(1, self.model.number - lag)
        cleanup = {True: CLEAN, False: LEAKY, None: None}[clean]
        expected = self.model.resolve(number, committed, clean)
        self.agree(expected, lambda op: resolve(op, committed, number, cleanup=cleanup))

    @precondition(lambda self: self.model.number)
    @rule()
    def withdraw(self):
        self.agree(self.model.withdraw(), lambda operation: operation.withdraw())

    @rule()
    def reopen(self):
        self.journals[1].close()

    @invariant()
    def all_three_agree(self):
        memory, sqlite = self.operations
        assert (memory.evidence, events(memory)) == (sqlite.evidence, events(sqlite))
        for operation in self.operations:
            found = (operation.state.value, len(operation.history), operation.receipt)
            assert found == (self.model.state, self.model.number, self.model.receipt)


def test_both_journals_follow_the_model():
    run_state_machine_as_test(Journals, settings=settings(stateful_step_count=50))
