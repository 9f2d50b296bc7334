"""The drill of tests/benchmarks/unattended.py, without the peers."""

from contextlib import nullcontext
from functools import partial

import pytest

from tests.benchmarks.unattended import OURS, drill
from tests.support.provider import FAULTS, LATE, place_order

UNSENT = {"refused connection", "killed before the send"}
COMMITTED = {"commit, then a reset", "commit, then a hang", LATE, "killed after the commit"}


@pytest.mark.parametrize(
    ("set_up", "finished"),
    [
        ("once with a lease", UNSENT),
        ("once with find", UNSENT | COMMITTED),
        ("once with find and void", set(FAULTS)),
    ],
)
def test_nothing_is_duplicated_however_late_the_commit_lands(set_up, finished, tmp_path):
    expected = {fault: "finished" if fault in finished else "held" for fault in FAULTS}
    assert drill(OURS[set_up], tmp_path) == expected


def test_the_drill_catches_a_worker_that_trusts_an_empty_lookup(tmp_path):
    trusting = partial(OURS["once with find"], void=lambda *_: True)
    expected = dict.fromkeys(FAULTS, "finished") | {LATE: "duplicated"}
    assert drill(trusting, tmp_path) == expected


def test_an_idempotency_key_that_the_provider_honours_needs_no_journal(tmp_path):
    def keyed(folder, client):
        return nullcontext(lambda url, order: place_order(client, url, order, key=order))

    assert drill(keyed, tmp_path, lateness=[0, 1]) == dict.fromkeys(FAULTS, "finished")
