"""`check_http` fails every wrong program for the right reason, and passes every right one."""

import pytest

from recovery_evidence.testing import check_http
from tests.support.checks import failed_cases, failure_of, on_one_line
from tests.testing.corpus import RIGHT, WRONG, Bank
from tests.testing.corpus_clients import CLIENTS, run_without_loop

ON_EVERY_CLIENT = "runs_under_once_with_find_and_void"


def on_each_client(entries):
    """The clients take turns. Each program gets two of them, or one if it needs slow forks."""
    names = list(CLIENTS)
    for number, entry in enumerate(entries):
        name, crashes = entry.program.__name__, "crashes" in entry.options
        turns = len(names) if name == ON_EVERY_CLIENT else 1 if crashes else 2
        for turn in range(turns):
            client = names[(number + 2 * turn) % len(names)]
            is_quick = turn == 0 and not crashes
            marks = [] if is_quick else [pytest.mark.large]
            yield pytest.param(entry, CLIENTS[client], id=f"{name}, {client}", marks=marks)


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def check(entry, client, bank, timeout, tmp_path):
    async def run(service):
        async with client(service, timeout()).opened() as opened:
            await entry.program(opened, tmp_path)

    options = entry.options | (
        {"commits": bank.charges.__getitem__} if "commits" in entry.options else {}
    )
    adapted = run if client.is_async else lambda service: run_without_loop(run(service))
    return lambda: check_http(adapted, bank, **options)


@pytest.mark.parametrize(("entry", "client"), list(on_each_client(WRONG)))
def test_check_http_fails_a_wrong_program_in_exactly_the_cases_that_break_it(entry, check, bank):
    text = failure_of(check)
    assert failed_cases(text) == entry.fails, text
    for phrase in entry.says:
        assert phrase in on_one_line(text)
    assert (max(bank.charges.values()) == 1) == entry.loses


@pytest.mark.parametrize(("entry", "client"), list(on_each_client(RIGHT)))
def test_check_http_passes_a_right_program(entry, check, bank):
    report = check()
    assert max(bank.charges.values()) == 1
    assert report.cases == (15 if "crashes" in entry.options else 12)
    # On a busy machine, the short timeout of the case with silence can defeat every try.
    assert (report.finished >= report.cases - 1) == entry.finishes_all
