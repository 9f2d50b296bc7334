import pytest

from tests.search.explore import CASTS, LIARS, Explorer, diagram
from tests.support import ROOT
from tests.support.journals import COMPLETED, WITHDRAWN

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("no_collector")]


def leaves_a_final_state(explorer):
    transitions = explorer.rules.journal.transitions
    return any(before in (COMPLETED, WITHDRAWN) for before, _ in transitions)


def test_no_reachable_state_of_the_machine_breaks_a_law_and_the_manual_shows_what_was_explored():
    explorers = [Explorer(cast) for cast in CASTS.values()]
    for name, explorer in zip(CASTS, explorers, strict=True):
        for fault, history in explorer.faults().items():
            pytest.fail(f"In the cast {name!r}, some states {fault}:\n{history}")
        assert not leaves_a_final_state(explorer)
    # Lies can repeat an effect, but not undo a final state.
    liars = Explorer(LIARS).explore()
    assert any(len(world.effects) > 1 for world in liars.worlds)
    assert not leaves_a_final_state(liars)
    assert diagram([*explorers, liars]) in (ROOT / "docs" / "reference/guarantees.md").read_text()
    states = sum(len(explorer.worlds) for explorer in explorers)
    assert f"{states:,} states" in (ROOT / "docs" / "reference/figures.md").read_text()
