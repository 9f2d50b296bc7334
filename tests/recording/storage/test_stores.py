"""What every store owes the recorder. The other tests of recording run on every store too."""

import os
import threading

import pytest
from attrs import evolve

from recovery_evidence import AttemptId, Cause, TerminalCategory, intent_digest
from recovery_evidence._util.bounds import MAX_BATCH_BYTES
from recovery_evidence.recording import JournalError, manual
from recovery_evidence.recording._core.machine import MAYBE_LOST, NEW
from recovery_evidence.recording._core.model import Claim, Event, Hold, Receipt, Record, Stored
from recovery_evidence.recording._storage.protocol import OPEN_MODES, Mode
from tests.support import LEAKY, MAYBE, make_evidence
from tests.support.journals import COMPLETED, QUARANTINED, RUNNING, WITHDRAWN, succeed

NAME = "a\0'é"
CLAIM = Claim(
    operation=NAME,
    number=1,
    scope="s\0",
    intent=intent_digest(b"x"),
    token=2**63 - 1,
    host="h\0st",
    pid=4242,
    lease_seconds=0.5,
)
EVIDENCE = make_evidence(
    effect=MAYBE,
    attempt=AttemptId(operation=NAME, number=1),
    causes=(Cause(name="X", message="\0"),),
)
FULL = Record(
    state=QUARANTINED,
    claim=CLAIM,
    marked=True,
    known_committed=True,
    receipt=Receipt("r\0", "json"),
    evidence=EVIDENCE,
    has_own_receipt=True,
    promised_facts=LEAKY,
    voidable=True,
    held_by=Hold.EXPIRY,
    voided_tokens=(1, 2),
    suspect_tokens=(3,),
    never_read_reference=True,
)
STARTED = Record(state=RUNNING, claim=CLAIM), Event("started")


@pytest.fixture
def store(journal):
    return journal._recorder._store


def test_an_unknown_name_reads_as_new_and_is_not_listed(store):
    stored = store.read(NAME)
    assert (stored.record, stored.revision) == (NEW, Stored(NEW).revision)
    assert (store.events(NAME), list(store.scan(None)), store.counts()) == ([], [], {})


@pytest.mark.parametrize("synced", [False, True])
def test_every_field_of_a_record_and_its_event_comes_back(store, synced):
    started = store.swap(NAME, Stored(NEW), *STARTED, synced)
    event = Event("late_end", "t\0", EVIDENCE, category=TerminalCategory.STRUCTURED_FAILURE)
    earlier = evolve(CLAIM, number=7, token=3)
    held = store.swap(NAME, started, FULL, event._replace(late=earlier), synced)
    read = store.read(NAME)
    assert read._replace(read_at=0) == held._replace(read_at=0, seen_synced=False)
    assert (read.record, read.steps, read.claimed_at) == (FULL, 2, started.changed_at)
    assert read.claimed_at <= read.changed_at <= read.read_at
    first, second = store.events(NAME)
    assert (first.event, first.claim.reference(), first.at) == (
        STARTED[1],
        CLAIM.reference(),
        started.changed_at,
    )
    assert (second.event._replace(late=None), second.claim.reference()) == (
        event,
        earlier.reference(),
    )
    assert (first.claim.attempt_id(), second.claim.attempt_id()) == (
        CLAIM.attempt_id(),
        earlier.attempt_id(),
    )
    assert list(store.scan(QUARANTINED)) == [(NAME, CLAIM.intent)]


@pytest.mark.parametrize("form", ["text", "json", "unknown"])
def test_a_receipts_form_comes_back_from_the_usual_three_steps(store, form):
    running = Record(state=RUNNING, claim=evolve(CLAIM, pid=os.getpid()))
    stored = store.swap(NAME, Stored(NEW), running, Event("started"), False)
    stored = store.swap(NAME, stored, evolve(running, marked=True), Event("marked"), True)
    done = evolve(running, state=COMPLETED, receipt=Receipt("17", form))
    store.swap(NAME, stored, done, Event("completed"), False)
    assert store.read(NAME).record.receipt == Receipt("17", form)


def test_a_scan_begins_at_its_start(journal, store):
    for name in ("a", "b", "b\0", "c"):
        journal.operation(name).withdraw()
    for state in (None, WITHDRAWN):
        assert [name for name, _ in store.scan(state, "b")] == ["b", "b\0", "c"]


def test_a_swap_from_anything_but_the_current_write_changes_nothing(store):
    started = store.swap(NAME, Stored(NEW), *STARTED, False)
    marked = store.swap(
        NAME, started, Record(state=RUNNING, claim=CLAIM, marked=True), Event("marked"), True
    )
    for stale in (Stored(NEW), started, marked._replace(step_id=marked.step_id ^ 1)):
        assert (
            store.swap(NAME, stale, Record(state=COMPLETED, claim=CLAIM), Event("completed"), True)
            is None
        )
        assert store.confirm(NAME, stale) is False
    assert store.swap("other", marked, Record(state=WITHDRAWN), Event("withdrawn"), True) is None
    assert store.confirm(NAME, marked) is True
    assert (len(store.events(NAME)), store.counts()) == (2, {RUNNING: 1})


def test_of_many_swaps_from_one_record_exactly_one_wins(store):
    names, barrier, wins = list(map(str, range(20))), threading.Barrier(4, timeout=60), []

    def race():
        for name in names:
            barrier.wait()
            if store.swap(name, Stored(NEW), Record(state=WITHDRAWN), Event("withdrawn"), False):
                wins.append(name)

    threads = [threading.Thread(target=race) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(wins) == sorted(names)


def test_a_closed_store_opens_again(store):
    started = store.swap(NAME, Stored(NEW), *STARTED, False)
    store.close()
    assert store.read(NAME).revision == started.revision


def test_a_durable_stores_mode_decides_which_steps_it_takes(durable):
    store = durable._recorder._store
    started = store.swap(NAME, Stored(NEW), *STARTED, False)
    store.change_mode(Mode.RESTORING, OPEN_MODES)
    for call in (
        lambda: store.swap(
            NAME, started, Record(state=RUNNING, claim=CLAIM, marked=True), Event("marked"), True
        ),
        lambda: store.confirm(NAME, started),
        lambda: store.change_mode(Mode.LIVE, OPEN_MODES),
    ):
        with pytest.raises(JournalError, match="restore has not finished"):
            call()
    assert store.swap(NAME, started, FULL, Event("restored"), False)
    store.change_mode(Mode.RESTORED, [Mode.RESTORING])
    lost = store.read("lost")
    assert lost.record == MAYBE_LOST
    assert store.swap("lost", Stored(NEW), *STARTED, False) is None
    assert store.swap("lost", lost, Record(state=WITHDRAWN), Event("withdrawn"), True)


def test_a_page_counts_the_history_of_a_completed_operation_in_its_size(durable):
    for name in "abc":
        for _ in range(MAX_BATCH_BYTES // 3072):
            with durable.operation(name).attempt(manual):
                pass
        succeed(durable.operation(name))
    pages = durable._recorder.pages(None, "", histories=True)
    assert [[entry.name for entry in page] for page in pages] == [["a", "b"], ["c"]]
