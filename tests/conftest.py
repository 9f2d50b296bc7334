"""Seeds and sizes for every generated test, and the journals that most tests run on."""

import gc
import os
import shutil
import signal
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

from recovery_evidence.recording import MemoryJournal, PostgresJournal, SqliteJournal
from tests.support import STORED, find_chromium
from tests.support.deliveries import leave_one_quick
from tests.support.loopback import stay_on_loopback
from tests.support.postgres import PostgresServer, new_schema

DEFAULT_SEED = 0
DEFAULT_CASES = 100


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=DEFAULT_SEED, help="seed of generated tests")
    parser.addoption("--cases", type=int, default=DEFAULT_CASES, help="cases per generated test")
    parser.addoption("--every-journal", action="store_true", help="count no journal as large")


def pytest_itemcollected(item):
    if not item.config.option.every_journal:
        durable = dict.fromkeys(("make_durable", "place"), DURABLE_KINDS)
        leave_one_quick(item, {"make_journal": ["memory", *DURABLE_KINDS], **durable})


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    stay_on_loopback()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    if config.option.cases < 1:
        raise pytest.UsageError("--cases must be at least 1")
    config.option.hypothesis_seed = str(config.option.seed)
    settings.register_profile(
        "seeded",
        max_examples=config.option.cases,
        derandomize=False,  # under CI, Hypothesis would otherwise ignore the seed
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter, config):
    for report in terminalreporter.getreports("failed"):
        options = f"--seed {config.option.seed} --cases {config.option.cases}"
        terminalreporter.write_line(f"Replay: pytest {options} '{report.nodeid}'")


@pytest.fixture
def seed(request):
    return request.config.option.seed


@pytest.fixture
def cases(request):
    return request.config.option.cases


@pytest.fixture
def no_collector():
    """For tests that raise at each point: Python drops what is raised inside a collection."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture
def golden(path):
    return shutil.copyfile(STORED / "journal-v1.db", path)


@pytest.fixture(scope="session")
def postgres():
    """One server for each pytest process. A test that harms its server starts its own."""
    # Autovacuum would take locks and transaction ids while a test is counting them.
    with PostgresServer(autovacuum="off") as server:
        yield server


DURABLE_KINDS = ["sqlite", "postgres"]


def journal_maker(request):
    """Each journal that it makes for one test has the same place, unless it is in memory."""
    if request.param == "memory":
        return MemoryJournal
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").url
        return partial(PostgresJournal, url, schema=new_schema())
    return partial(SqliteJournal, request.getfixturevalue("path"))


@pytest.fixture(params=["memory", *DURABLE_KINDS])
def make_journal(request):
    return journal_maker(request)


@pytest.fixture(params=DURABLE_KINDS)
def make_durable(request):
    return journal_maker(request)


@pytest.fixture
def journal(make_journal):
    """Each test that takes this runs against every journal."""
    with make_journal() as journal:
        yield journal


@pytest.fixture
def durable(make_durable):
    with make_durable() as journal:
        yield journal


@pytest.fixture
def operation(journal):
    return journal.operation("charge-17")


@pytest.fixture(scope="session")
def chromium():
    path = find_chromium()
    if path is None:
        reason = "no chromium on PATH, and RECOVERY_EVIDENCE_CHROMIUM is not set"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return path
