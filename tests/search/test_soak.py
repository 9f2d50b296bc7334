import pytest

from tests.support import python


@pytest.mark.parametrize(
    ("mode", "must_occur"),
    [
        ([], ["recovered as quarantined", "recovered as ready"]),
        (["--unattended"], ["expired, and the owner lived on", "found", "freed by a void"]),
    ],
    ids=["supervised", "unattended"],
)
def test_killing_workers_at_random_repeats_no_effect_and_leaves_nothing_held(
    seed, mode, must_occur
):
    options = ["--seed", seed, "--cases", 150, "--seconds", 120, *mode]
    result = python("-m", "tests.search.soak", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    # It proves something only if it went through the hard cases.
    tally = dict(line.split(": ") for line in result.stdout.splitlines())
    assert [label for label in must_occur if tally.get(label, "0") == "0"] == []
