import pytest

from recovery_evidence.recording._core import machine
from tests.search.explore import Explorer
from tests.support import ROOT
from tests.support.journals import COMPLETED, WITHDRAWN


def test_no_reachable_state_repeats_an_effect_and_every_held_one_has_a_way_out():
    explorer = Explorer().explore()
    assert explorer.duplicates() == []
    assert explorer.wrongly_ready_or_completed() == []
    assert explorer.dead_ends() == []
    assert f"{len(explorer.worlds):,} states" in (ROOT / "docs" / "verification.md").read_text()


def test_lies_can_repeat_an_effect_but_not_undo_a_final_state_and_the_diagram_is_current():
    explorer = Explorer(attempts=2, honest=False).explore()
    assert explorer.duplicates()
    assert not {before for before, _ in explorer.transitions} & {COMPLETED, WITHDRAWN}
    assert explorer.diagram() in (ROOT / "docs" / "recording.md").read_text()


@pytest.mark.parametrize(
    ("name", "broken", "attempts", "finder"),
    [
        ("holds", lambda record, claim: True, 1, Explorer.wrongly_ready_or_completed),
        ("_expect", lambda record, *_: record.claim, 3, Explorer.duplicates),
        ("_is_safe", lambda evidence: False, 1, Explorer.dead_ends),
    ],
    ids=["no fence", "no staleness check", "never safe"],
)
def test_the_search_finds_a_broken_machine(monkeypatch, name, broken, attempts, finder):
    monkeypatch.setattr(machine, name, broken)
    assert finder(Explorer(attempts).explore())
