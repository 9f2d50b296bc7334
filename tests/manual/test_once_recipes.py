"""The manual's recipes for `once`, taken from their pages and run under `check_http`."""

from contextlib import suppress
from datetime import date

import httpx
import pytest

from recovery_evidence.adapters import watched_clients
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import Found, IntentMismatchError, MemoryJournal, require_attempt
from recovery_evidence.testing import check_http
from tests.support import ROOT, python
from tests.support.docs import BLOCK
from tests.support.recipe_provider import RecipeProvider


@pytest.fixture(autouse=True)
def own_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(tmp_path / "journal.db"))


@pytest.fixture
def provider():
    return RecipeProvider()


def recipe(page, *edits, url="https://api.bank.test"):
    """The names that the page's first block defines, after each (old, new) edit of its text."""
    code = BLOCK.search((ROOT / "docs" / page).read_text())[1]
    for old, new in edits:
        assert old in code
        code = code.replace(old, new)
    names = {"URL": url, "__name__": __name__}
    exec(code, names)
    return names


def check(names, work, provider, **options):
    hosts = [names["client"].base_url.host]
    return check_http(lambda it: work(it.name), provider, hosts=hosts, crashes=True, **options)


@pytest.mark.large
def test_the_once_pages_service_passes_check_http_and_finds_each_lost_charge(provider):
    names = recipe("guide/once.md")

    def work(order):
        names["charge"](names["Order"](id=order, cents=1990), "visa")

    check(names, work, provider)
    only = "POST /charges: reset after the commit"
    assert check(names, work, provider, only=only).finished == 1


@pytest.mark.large
def test_the_recurring_recipe_passes_check_http(provider):
    names = recipe(
        "guide/names.md",
        ("MemoryJournal()", "SqliteJournal(os.environ['JOURNAL'])"),
        ("import MemoryJournal", "import SqliteJournal\nimport os"),
    )
    check(names, lambda customer: names["renew"](customer, date(2026, 3, 1), 900), provider)


class FlakyBank:
    """Commits the first charge and answers 503. It honours a void, and has no lag."""

    def __init__(self):
        self.cards = []

    def __call__(self, request):
        self.cards.append(request.content)
        return httpx.Response(503 if len(self.cards) == 1 else 200, json={"id": "ch"})

    def find(self, held, order, cents, card):
        return Found("ch") if any(card.encode() in each for each in self.cards) else None


@pytest.mark.parametrize(("intent", "charges"), [("{cents} {card}", 1), ("{cents}", 2)])
def test_a_second_card_is_charged_too_unless_the_card_is_in_the_intent(intent, charges):
    """The case that names.md gives as the reason for intents."""
    bank, is_reachable = FlakyBank(), False

    def find(*arguments):
        return bank.find(*arguments) if is_reachable else 1 / 0

    journal, client = MemoryJournal(), httpx.Client(transport=httpx.MockTransport(bank))
    watch(client)

    @journal.once("charge-{order}", watched_clients, intent=intent, find=find, void=lambda *_: True)
    def charge(order, cents, card) -> str:
        body = {"card": card, "reference": require_attempt().reference}
        return client.post("http://127.0.0.1/charges", json=body).raise_for_status().json()["id"]

    with pytest.raises(httpx.HTTPStatusError):
        charge(17, 1990, "visa")
    is_reachable = True
    with suppress(IntentMismatchError):
        charge(17, 1990, "amex")
    assert len(bank.cards) == charges


def run_pytest(*arguments, **options):
    result = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.large
@pytest.mark.timeout(600)  # it forks hundreds of workers, which a busy machine makes slow
def test_the_order_service_example_passes_its_own_tests():
    assert "6 passed" in run_pytest(cwd=ROOT / "docs" / "examples" / "order_service", timeout=570)
