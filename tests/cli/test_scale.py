"""Work on a whole journal takes bounded batches. tests/benchmarks/memory.py has the full size."""

import gc
import logging
import os
import sys
import tracemalloc
from contextlib import redirect_stdout
from datetime import timedelta

import pytest

from recovery_evidence._cli import main
from recovery_evidence._util.bounds import MAX_LOG_BYTES
from recovery_evidence.recording import AlreadyCompletedError, SqliteJournal, manual
from tests.support import wait_until
from tests.support.forks import FORK, finish, start
from tests.support.journals import COMPLETED, QUARANTINED, events, fail, succeed
from tests.support.places import Place, fill

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _no_logging():
    logging.disable()  # pytest would keep each record
    yield
    logging.disable(logging.NOTSET)


def peak_bytes(*words):
    with open(os.devnull, "w", buffering=1) as sink, redirect_stdout(sink):
        gc.collect()
        tracemalloc.start()
        try:
            assert main(words) == (1 if words[0] == "status" else 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.large
def test_peak_memory_does_not_grow_with_the_journal(kind, new_place, monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("recovery_evidence.") and hasattr(module, "MAX_BATCH_ROWS"):
            monkeypatch.setattr(module, "MAX_BATCH_ROWS", 10)

    def peaks(size):
        source, target = new_place(kind), new_place(kind)
        fill(source, size, held=size // 2, padding=(padding := "\U0001f600" * 240))
        with source.open() as journal:
            fail(journal.operation(f"ready{padding}"), marked=False)
        source.multiply(f"ready{padding}", size // 2)
        verbs = ("init", "list", "status", "reconcile", "restored")
        return {
            **{verb: peak_bytes(verb, *source.as_journal) for verb in verbs},
            "copy": peak_bytes("copy", *source.as_journal, *target.as_target),
            "prune": peak_bytes("prune", *target.as_journal, "--older-than=0s"),
        }

    peaks(10)  # loads and caches what every run needs
    small, large = peaks(60), peaks(300)
    growth = {verb: (large[verb] - small[verb]) / 240 for verb in small}
    assert max(growth.values()) < 450, growth  # keeping only the held names would take over 500


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.large
def test_long_receipts_make_the_batches_shorter(kind, new_place):
    place, target = new_place(kind), new_place("sqlite")
    with place.open() as journal:
        succeed(journal.operation("a"), "r" * 262_144)
    place.multiply("a", 99)
    assert peak_bytes("list", *place.as_journal) < 10_000_000  # of 26 MB
    assert peak_bytes("copy", *place.as_journal, *target.as_target) < 25_000_000  # of 52 MB
    assert target.sql("SELECT sum(length(receipt)) FROM operations") == [(100 * 262_144,)]


@pytest.mark.large
def test_a_restore_keeps_sqlites_log_small(path):
    fill(Place(path), 3001, held=3000)
    sizes = []

    def measure(*_):
        sizes.append(os.path.getsize(f"{path}-wal"))

    with SqliteJournal(path, on_change=measure) as journal:
        journal.restored()
        assert journal.counts()[QUARANTINED] == len(sizes) == 3000
    assert max(sizes) < 2 * MAX_LOG_BYTES < os.path.getsize(path)


def test_pruning_keeps_the_owner_and_times_that_format_1_left_to_its_events(golden):
    place = Place(golden)
    before = place.contents()
    with place.open() as journal:
        assert journal.prune(timedelta(0)) == 2
    for name, (seen, history) in place.contents().items():
        if seen.state is COMPLETED:
            was = before.pop(name)[0]
            for field in ("attempt", "reference", "host", "pid", "changed_at"):
                assert getattr(seen, field) == getattr(was, field)
            assert (seen.receipt, history) == (None, ())
        else:
            assert (seen, history) == before[name]
    assert place.sql("SELECT count(*) FROM events WHERE name = 'receipt'") == [(0,)]


def test_pruning_beside_live_workers_repeats_nothing_and_spares_the_unfinished(place, tmp_path):
    fill(place, 1200, held=2)
    effects, stop = tmp_path / "effects", FORK.Event()
    effects.touch()

    def work(worker):
        journal, number = place.open(), 0
        while not stop.is_set():
            number += 1
            operation = journal.operation(f"done-{number * 7 % 1200:08}-{worker}-{number}")
            fail(operation, marked=False)
            with operation.attempt(manual) as attempt:
                attempt.begin_effect()
                assert events(operation) == [["started", "interrupted"], ["started", "marked"]]
                with effects.open("a") as file:
                    print(operation.name, file=file)
            with pytest.raises(AlreadyCompletedError):
                succeed(operation)

    def done():
        return effects.read_text().split()

    workers, pruned = [start(lambda worker=worker: work(worker)) for worker in "ab"], []
    with place.open() as journal:
        wait_until(done)
        wait_until(lambda: pruned.append(journal.prune(timedelta(0))) or len(done()) > 60, 120)
        stop.set()
        finish(*workers)
        pruned.append(journal.prune(timedelta(0)))
        assert sum(pruned) == journal.counts()[COMPLETED] == 1198 + len(done())
        assert events(journal.operation("held")) == [["started", "marked", "interrupted"]]
    assert place.sql("SELECT count(*) FROM events") == [(6,)]
