import re

from tests.support import python


def test_a_short_soak_repeats_no_effect_and_loses_no_mark(seed):
    result = python("-m", "tests.search.soak", "--seed", seed, "--cases", 150, "--seconds", 120)
    assert result.returncode == 0, result.stdout + result.stderr
    # It proves something only if kills landed on both sides of a mark.
    assert re.search(
        "(?s)recovered as quarantined: [1-9].*recovered as ready: [1-9]", result.stdout
    )
