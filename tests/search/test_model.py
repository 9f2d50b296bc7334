"""Every journal beside a small model: each durable one takes the same steps as one in memory."""

import itertools
import time
from contextlib import suppress
from datetime import timedelta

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
    Found,
    MemoryJournal,
    StateConflictError,
)
from tests.search.model import REFUSED, Model, Owner
from tests.support import CLEAN, LEAKY
from tests.support.journals import Worker, events, resolve

OWNERS = st.integers(0, 3)
LAG = st.sampled_from([0, 0, 0, 1])  # how stale a supervisor's or operator's view is
MOSTLY = st.sampled_from([True, True, True, False])
TICK = 0.001
LEASES = {"over": TICK, "long": 3600, None: None}
CARD_A, CARD_B = ("sha256:" + digit * 64 for digit in "ab")
INTENTS = st.sampled_from([CARD_A, CARD_A, CARD_B, None])
NAMES = map(str, itertools.count())


def in_state(*states):
    return precondition(lambda self: self.model.state in states)


with_an_owner = precondition(lambda self: self.owners)


class Journals(RuleBasedStateMachine):
    def __init__(self, durable):
        super().__init__()
        self.journals = [MemoryJournal(), durable]
        self.was_reopened = False
        self.next_operation()

    def agree(self, expected, call, subjects=None):
        results = []
        for subject in subjects or self.operations:
            try:
                results.append(call(subject))
            except (AttemptRefusedError, StateConflictError):
                results.append(REFUSED)
        assert [result == REFUSED for result in results] == [expected == REFUSED] * 2
        return results

    def handles(self, intent, amendable):
        name = self.operations[0].name
        return [each.operation(name, intent=intent, amendable=amendable) for each in self.journals]

    def owner(self, index):
        return self.owners[index % len(self.owners)]

    @in_state("completed", "withdrawn")
    @rule()
    def next_operation(self):
        name = next(NAMES)
        self.model, self.owners, self.was_pruned = Model(), [], False
        self.operations = [journal.operation(name) for journal in self.journals]
        self.views = []  # oldest first: each history, and the two revisions that go with it
        self.prune_all(timedelta(0), forget=True)

    # The owners.

    @rule(
        lease=st.sampled_from(["over", "over", "long", None]),
        intent=INTENTS,
        amendable=MOSTLY,
        reads=MOSTLY,
        marks=MOSTLY,
    )
    def start(self, lease, intent, amendable, reads, marks):
        owner = Owner(lease, intent)
        workers = self.agree(
            self.model.start(owner, amendable),
            lambda operation: Worker(operation, lease=LEASES[lease]),
            self.handles(intent, amendable),
        )
        if REFUSED not in workers:
            time.sleep(2 * TICK if lease == "over" else 0)
            owner.workers = workers
            self.owners.append(owner)
            if reads:
                self.read_reference(-1)
            if marks:
                self.mark(-1)

    @with_an_owner
    @rule(index=OWNERS)
    def read_reference(self, index):
        owner = self.owner(index)
        owner.read_reference = True
        for operation, worker in zip(self.operations, owner.workers, strict=True):
            is_current = worker.attempt.reference == operation.snapshot().reference
            assert is_current is (owner is self.model.latest)

    @with_an_owner
    @rule(index=OWNERS)
    def mark(self, index):
        owner = self.owner(index)
        expected = self.model.mark(owner)
        marks = self.agree(expected, lambda worker: worker.attempt.begin_effect(), owner.workers)
        if REFUSED not in marks:
            owner.open_marks.append(marks)

    @precondition(lambda self: any(owner.open_marks for owner in self.owners))
    @rule()
    def refute(self):
        owner = next(owner for owner in self.owners if owner.open_marks)
        owner.marks -= 1
        self.agree(None, lambda mark: mark.refute(), owner.open_marks.pop())

    @with_an_owner
    @rule(index=OWNERS, text=st.sampled_from(["r-1", "r-2"]))
    def set_receipt(self, index, text):
        owner = self.owner(index)
        self.model.set_receipt(owner, text)
        self.agree(None, lambda worker: worker.attempt.set_receipt(text), owner.workers)

    @with_an_owner
    @rule(index=OWNERS)
    def leak(self, index):
        owner = self.owner(index)
        self.model.leak(owner)
        self.agree(None, lambda worker: worker.attempt.report(cleanup=LEAKY), owner.workers)

    @with_an_owner
    @rule(index=OWNERS, fails=st.booleans())
    def end(self, index, fails):
        owner = self.owners.pop(index % len(self.owners))
        held = self.model.holds(owner)
        errors = {worker: OSError() for worker in owner.workers}
        expected = self.model.end(owner, fails)
        self.agree(expected, lambda worker: worker.end(errors[worker] if fails else None), errors)
        if held:
            for journal, error in zip(self.journals, errors.values(), strict=True):
                assert journal.retry_if()(error) is (fails and self.model.state == "ready")

    # Reconcilers.

    @rule()
    def reconcile_without_hooks(self):
        self.model.begin_reconciling()
        for operation in self.operations:
            assert operation.reconcile().value == self.model.state

    @rule(
        void=st.sampled_from([True, True, True, False, None]),
        found=st.sampled_from([None, None, None, "r-3"]),
        mishap=st.sampled_from([None, None, None, None, "error", "overtaken"]),
        caller=st.none() | st.tuples(INTENTS, st.booleans()),
    )
    def reconcile(self, void, found, mishap, caller=None):
        """`caller` is the intent of the handle that asks, and whether that is amendable."""
        model, expected_calls = self.model, []
        intent, amendable = caller or (None, False)
        speaks_for_any = intent is None and not amendable
        if model.begin_reconciling() and (speaks_for_any or model.accepts(intent)):
            is_voided = void is not None and model.is_voidable and not model.happened
            is_voided &= speaks_for_any or model.has_intent(intent)
            expected_calls = ["void"] * is_voided + ["find"]
            if is_voided:
                model.ask_void()
            was_overtaken = (
                mishap == "overtaken" and model.resolve(model.number, False, False) != REFUSED
            )
            if mishap != "error" and not was_overtaken:
                model.take_answer(found, is_voided and void)
        for operation in self.handles(intent, amendable):
            assert self.ask(operation, void, found, mishap) == expected_calls

    @in_state("running", "quarantined")
    @rule()
    def void_and_find_nothing(self):
        """The usual case has a rule of its own, so that long runs pass through it often."""
        self.reconcile(void=True, found=None, mishap=None)

    @in_state("ready")
    @rule(intent=INTENTS, void=st.booleans())
    def outlive_a_lease_and_a_void(self, intent, void):
        """So has this one, which would otherwise take several lucky steps in a row."""
        self.start("over", intent, amendable=True, reads=True, marks=True)
        self.reconcile(void, found=None, mishap=None)

    def ask(self, operation, voids, found, mishap):
        calls = []

        def void(snapshot):
            calls.append("void")
            return voids

        def find(snapshot):
            calls.append("find")
            assert snapshot == operation.snapshot()
            if mishap == "error":
                raise LookupError
            if mishap == "overtaken":
                with suppress(StateConflictError):
                    resolve(operation, False, snapshot.attempt.number, cleanup=LEAKY)
            return found and Found(found)

        with suppress(LookupError):
            state = operation.reconcile(find, void=None if voids is None else void)
            assert state.value == self.model.state
        return calls

    # People.

    def act_on_a_view(self, view, model_step, step):
        """`view` is how many changes ago the person read the revision, or None for no revision."""
        revisions = [None, None]
        if view is not None:
            view = min(view, len(self.views) - 1)
            revisions = self.views[-1 - view][1]
        pairs = list(zip(self.operations, revisions, strict=True))
        self.agree(REFUSED if view else model_step(), lambda pair: step(*pair), pairs)

    @rule(lag=LAG, view=st.none() | LAG, known=st.booleans(), clean=st.booleans())
    def recover(self, lag, view, known, clean):
        number = max(1, self.model.number - lag)
        kind = InterruptionKind.PROCESS_EXIT if known else InterruptionKind.UNKNOWN
        finding = {"attempt": number, "kind": kind, "cleanup": CLEAN if clean else LEAKY}
        self.act_on_a_view(
            view,
            lambda: self.model.recover(number, known, clean),
            lambda op, revision: op.recover(**finding, note="it is gone", revision=revision),
        )

    @rule(
        lag=LAG,
        view=st.none() | LAG,
        committed=st.sampled_from([False, False, True]),
        clean=st.sampled_from([True, None, False]),
    )
    def resolve(self, lag, view, committed, clean):
        number = max(1, self.model.number - lag)
        cleanup = {True: CLEAN, False: LEAKY, None: None}[clean]
        self.act_on_a_view(
            view,
            lambda: self.model.resolve(number, committed, clean),
            lambda op, revision: resolve(op, committed, number, cleanup=cleanup, revision=revision),
        )

    @precondition(lambda self: self.model.number)
    @rule(view=st.none() | LAG, text=st.sampled_from(["r-4", "r-5"]))
    def correct_receipt(self, view, text):
        old = self.model.receipt
        self.act_on_a_view(
            view,
            lambda: self.model.correct_receipt(text),
            lambda op, revision: op.correct_receipt(text, note="", revision=revision),
        )
        if old not in (None, self.model.receipt):
            for operation in self.operations:
                notes = [note for attempt in operation.history for note in attempt.notes]
                corrections = [note.text for note in notes if note.event == "receipt_corrected"]
                assert old in corrections[-1]

    @precondition(lambda self: self.model.number)
    @rule(sure=MOSTLY)
    def withdraw(self, sure):
        if not sure:  # seldom, since little can happen afterwards
            self.agree(self.model.withdraw(), lambda operation: operation.withdraw())

    def prune_all(self, older_than, forget):
        time.sleep(TICK)
        return [journal.prune(older_than, forget=forget) for journal in self.journals]

    @rule(recent=MOSTLY, forget=st.booleans())
    def prune(self, recent, forget):
        has_history = bool(self.operations[0].history)
        is_due = recent and self.model.state == "completed" and (forget or has_history)
        assert self.prune_all(timedelta(days=0 if recent else 1), forget) == [is_due] * 2
        if is_due:
            assert [operation.history for operation in self.operations] == [(), ()]
            self.model.receipt, self.was_pruned = None, True
            if forget:
                self.model, self.owners, self.views = Model(), [], []

    @precondition(lambda self: not self.was_reopened)  # once in a run, since it is slow
    @rule()
    def reopen(self):
        self.was_reopened = True
        self.journals[1].close()

    @invariant()
    def all_three_agree(self):
        memory, durable = self.operations
        history, model = events(memory), self.model
        assert history == events(durable)
        assert self.was_pruned or len(history) == model.number
        snapshots = [operation.snapshot() for operation in self.operations]
        assert snapshots[0].evidence == snapshots[1].evidence
        for each in snapshots:
            found = (each.state.value, each.attempt.number if each.attempt else 0, each.receipt)
            assert found == (model.state, model.number, model.receipt)
            assert each.marked is model.marked
            assert model.has_intent(each.attempt and each.attempt.intent)
            is_leased = model.state == "running" and model.latest.lease is not None
            assert (each.lease_ends_at is not None) is is_leased
        self.check_revisions(history, [each.revision for each in snapshots])

    def check_revisions(self, history, revisions):
        """A revision changes with the history, and never comes back."""
        if self.views and self.views[-1][0] == history:
            assert self.views[-1][1] == revisions
        else:
            assert not any(set(revisions) & set(earlier) for _, earlier in self.views)
            self.views.append((history, revisions))


def test_memory_and_durable_journals_follow_an_independent_model_at_every_step(durable, caplog):
    caplog.set_level("CRITICAL", "recovery_evidence")  # or a failure drowns in warnings
    options = settings(stateful_step_count=50)
    run_state_machine_as_test(lambda: Journals(durable), settings=options)
