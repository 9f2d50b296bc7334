"""The HTTP pages' recipes, exactly as written, meet every fault of `check_http`."""

from contextlib import suppress

import httpx
import pytest

from recovery_evidence.adapters import watched_clients
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import MemoryJournal, SqliteJournal
from recovery_evidence.testing import check_http
from tests.support.docs import run_block
from tests.support.fault_server import FaultServer
from tests.support.sdks import quick_checks

pytestmark = pytest.mark.filterwarnings("ignore:check_http. the client outwaited")

RECIPES = {
    "httpx": ("http.md", "def charge("),
    "requests": ("http.md", "charge-18"),
    "aiohttp": ("http.md", "charge-19"),
    "hooks": ("http.md", "/health"),
    "stop_on_doubt": ("repeats.md", "def buy("),
}


@pytest.fixture(autouse=True)
def _quick():
    with quick_checks():
        yield


def recipe(name, make_journal, monkeypatch):
    """The page's own journal gives way to one that is new in each case."""
    page, block = RECIPES[name]

    def run(service):
        journal = make_journal(service.name)
        monkeypatch.setattr("recovery_evidence.recording.MemoryJournal", lambda: journal)
        names = {"journal": journal, "watched_clients": watched_clients}
        if name == "hooks":  # it calls the first block's function, whose own call goes elsewhere
            with FaultServer() as elsewhere:
                names["URL"] = elsewhere.url
                run_block(*RECIPES["httpx"], names)
        run_block(page, block, names | {"URL": service.url})

    return run


@pytest.mark.large
@pytest.mark.parametrize("name", RECIPES)
def test_an_http_recipe_passes_check_http_with_crashes(name, tmp_path, monkeypatch):
    run = recipe(name, lambda case: SqliteJournal(tmp_path / f"{case}.db"), monkeypatch)
    assert check_http(run, crashes=True).finished >= 1


def test_the_first_http_recipe_passes_check_http(monkeypatch):
    assert check_http(recipe("httpx", lambda _: MemoryJournal(), monkeypatch)).cases >= 12


@pytest.mark.large
def test_the_mocked_recipes_function_passes_check_http():
    names = {}
    run_block("http-mocks.md", "def mocked(", names)

    def run(service):
        with names["make_client"](base_url=service.url, verify=False) as client:
            with suppress(httpx.HTTPError):
                return names["charge"](client, service.name)
            names["charge"](client, service.name)

    assert check_http(run).finished >= 2  # after the refused connection, and after the 429


def test_check_http_fails_a_once_function_that_returns_try_later():
    @MemoryJournal().once("charge-{name}", watched_clients)
    def charge(client, name) -> str:
        try:
            return client.post("/charges").raise_for_status().text
        except httpx.ConnectError:
            return "try later"

    def run(service):
        with httpx.Client(base_url=service.url, verify=False) as client:
            watch(client)
            charge(client, service.name)

    with pytest.raises(AssertionError, match="refused"):
        check_http(run)


def test_check_http_fails_a_resend_with_a_new_timestamp_without_stop_on_doubt(monkeypatch):
    monkeypatch.setattr("recovery_evidence.adapters.httpx.watch", lambda client, **_: watch(client))
    run = recipe("stop_on_doubt", lambda _: MemoryJournal(), monkeypatch)
    with pytest.raises(AssertionError, match="committed twice"):
        check_http(run, only="POST /orders: reset after the commit")
