"""The HTTP page's first service, exactly as written, against faults."""

from contextlib import suppress

import pytest

from recovery_evidence.recording import MemoryJournal, SqliteJournal
from recovery_evidence.testing import check_http
from tests.support.docs import run_block
from tests.support.journals import COMPLETED, QUARANTINED, READY


@pytest.fixture
def first_service(monkeypatch):
    def run(journal, url):
        monkeypatch.setattr("recovery_evidence.recording.MemoryJournal", lambda: journal)
        run_block("integrations/http.md", "def charge(", {"URL": url})

    return run


@pytest.mark.parametrize(
    ("fault", "state"),
    [("price check", READY), ("429", READY), ("commit, 502", QUARANTINED), ("402", QUARANTINED)],
)
def test_the_first_service_runs_again_where_its_hooks_say(first_service, serve, fault, state):
    server, journal = serve(fault), MemoryJournal()
    server.read_statuses.extend([503] * bool(server.take("price check")))
    for expected in (state, COMPLETED if state is READY else state):
        with suppress(Exception):
            first_service(journal, server.url)
        assert journal.operation("charge-17").state is expected
    assert server.commits == (fault != "402")


@pytest.mark.large
def test_the_first_service_passes_check_http_with_crashes(first_service, tmp_path):
    def run(service):
        first_service(SqliteJournal(tmp_path / f"{service.name}.db"), service.url)

    assert check_http(run, crashes=True).finished >= 2
