import pytest

from recovery_evidence.recording._core import machine, syncing
from tests.search.explore import CASTS, LIARS, Explorer, diagram
from tests.support import CLEAN, ROOT
from tests.support.journals import COMPLETED, RUNNING, WITHDRAWN

PEOPLE, UNATTENDED, UNTIDY = CASTS.values()
REAL_EXPIRE, REAL_ANSWER, REAL_SYNC = machine.expire, machine.take_answer, syncing.must_sync


def leaves_a_final_state(explorer):
    return any(before in (COMPLETED, WITHDRAWN) for before, _ in explorer.rules.transitions)


def finds_a_duplicate(cast):
    explorer = Explorer(cast)
    return any(map(explorer.repeats_an_effect, explorer.visit()))


@pytest.mark.large
def test_no_reachable_state_repeats_an_effect_and_every_held_one_has_a_way_out():
    explorers = [Explorer(cast).explore() for cast in CASTS.values()]
    for explorer in explorers:
        assert {label: worlds[0] for label, worlds in explorer.faults().items() if worlds} == {}
        assert not leaves_a_final_state(explorer)
    states = sum(len(explorer.worlds) for explorer in explorers)
    assert f"{states:,} states" in (ROOT / "docs" / "verification.md").read_text()
    # Lies can repeat an effect, but not undo a final state.
    liars = Explorer(LIARS).explore()
    assert liars.faults()["repeat an effect"]
    assert not leaves_a_final_state(liars)
    assert diagram([*explorers, liars]) in (ROOT / "docs" / "recording.md").read_text()


def expire_without(**forgotten):
    return lambda record, age: REAL_EXPIRE(record._replace(**forgotten), age)


def free_on_none(record, found, receipt, voided):
    return REAL_ANSWER(record, found, receipt, True)


def complete_on_none(record, found, receipt, voided):
    return REAL_ANSWER(record, True, receipt, voided)


def never_sync_a_mark(before, event):
    return event.name != "marked" and REAL_SYNC(before, event)


@pytest.mark.parametrize(
    ("module", "name", "broken", "cast"),
    [
        (machine, "expire", expire_without(marked=False), UNATTENDED),
        (machine, "take_answer", free_on_none, UNATTENDED),
        (machine, "holds", lambda record, claim: record.state is RUNNING, UNATTENDED),
        (syncing, "must_sync", never_sync_a_mark, UNATTENDED),
        (machine, "expire", expire_without(promised_facts=CLEAN), UNTIDY),
        (
            machine,
            "may_void",
            lambda record: record.held_by is not None,
            UNTIDY._replace(operators=0),
        ),
        (machine, "_expect", lambda record, *_: record.claim, PEOPLE),
    ],
    ids=[
        "expiry ignores the mark",
        "None alone frees",
        "a fenced owner can mark its successor's attempt",
        "a mark is not synced",
        "expiry ignores lowered facts",
        "a void covers a request without a reference",
        "a finding may be about an earlier attempt",
    ],
)
@pytest.mark.large
def test_the_search_finds_a_duplicate_in_a_broken_machine(monkeypatch, module, name, broken, cast):
    monkeypatch.setattr(module, name, broken)
    assert finds_a_duplicate(cast)


def test_the_search_finds_a_duplicate_if_reconcilers_ignore_the_revision():
    assert finds_a_duplicate(UNATTENDED._replace(reconcilers=1, ignored_revisions=True))


@pytest.mark.parametrize(
    ("name", "broken", "fault"),
    [
        ("_is_safe", lambda evidence: False, "have no way out"),
        ("expire", lambda record, age: (record, None), "have no way out"),
        ("may_void", lambda record: False, "have no way out"),
        ("take_answer", complete_on_none, "are wrongly ready or completed"),
    ],
    ids=["never safe", "no expiry", "no void", "None completes"],
)
def test_the_search_finds_other_faults(monkeypatch, name, broken, fault):
    monkeypatch.setattr(machine, name, broken)
    assert Explorer(UNATTENDED._replace(attempts=1)).explore().faults()[fault]
