"""The recipes of the guide, taken from their page and run under faults."""

import asyncio
import collections
from contextlib import suppress

import httpx
import pytest

from recovery_evidence.recording import IntentMismatchError
from recovery_evidence.testing import check_http
from tests.support import ROOT
from tests.support.docs import compile_blocks
from tests.support.fault_server import FaultServer, Listener
from tests.support.mail_server import MailServer
from tests.support.recipe_provider import RecipeProvider


@pytest.fixture
def provider():
    return RecipeProvider()


@pytest.fixture
def names(path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str(path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {"URL": "http://127.0.0.1", "__name__": __name__}
    for code in compile_blocks(ROOT / "docs" / "guide" / "recipes.md"):
        exec(code, names)
    with names["journal"], names["client"]:
        yield names


def check(names, work, provider, **options):
    def run(service):
        names["client"].base_url = service.url
        return work(service.name)

    return check_http(run, provider, crashes=True, **options)


@pytest.mark.large
def test_the_decline_recipe_passes_check_http_with_a_second_card(names, provider):

    def work(order):
        with suppress(names["CardDeclined"], IntentMismatchError, httpx.HTTPError):
            names["pay"](order, 1990, "expired")
        names["pay"](order, 1990, "visa")

    def commits(order):
        return sum(row["order"] == order for row in provider.rows["/charges"])

    check(names, work, provider, commits=commits)


@pytest.mark.large
@pytest.mark.parametrize("address", ["1 High Street", "the moon"])
def test_the_compensation_recipe_passes_check_http(names, provider, address):
    check(names, lambda order: names["fulfil"](order, 1990, address), provider)


@pytest.mark.large
def test_the_batch_recipe_passes_check_http_and_delivers_each_record_once(names, provider):

    def work(batch):
        names["send_all"](batch, [f"{batch} {each}" for each in "abc"])

    def commits(batch):
        records = (each.rpartition(" ") for each in provider.delivered)
        return collections.Counter(letter for owner, _, letter in records if owner == batch)

    check(names, work, provider, commits=commits)
    assert provider.delivered[:3] == [provider.delivered[0][:-1] + each for each in "abc"]


async def ask_for_refund(names, order):
    from mcp import Client

    async with Client(names["server"]) as model:
        return await model.call_tool("refund_order", {"order": order, "cents": 1990})


@pytest.mark.large
def test_the_mcp_recipe_passes_check_http(names, provider):

    async def work(name):
        answer = await ask_for_refund(names, int.from_bytes(name.encode()) % (2**53 - 111))
        assert not answer.is_error

    check(names, work, provider)


@pytest.mark.large
def test_the_mcp_recipe_tells_the_model_whether_the_refund_may_have_happened(names):
    async def main():
        unsent = await ask_for_refund(names, 17)
        names["client"].base_url = server.url
        return unsent, await ask_for_refund(names, 17), await ask_for_refund(names, "17")

    with Listener() as closed, FaultServer("commit, reset") as server:
        names["client"].base_url = closed.url
        answers = asyncio.run(main())
    assert [each.is_error for each in answers] == [True] * 3
    unsent, lost, refused = (each.content[0].text for each in answers)
    assert "Nothing was sent" in unsent
    assert "may already have happened" in lost
    assert (refused, server.commits) == (lost, 1)


@pytest.mark.large
@pytest.mark.parametrize(
    ("send", "fault", "mails"),
    [
        ("send_offer", "deliver, hang up", 1),
        ("send_offer", "451 to the message", 1),
        ("send_welcome", "deliver, hang up", 2),
        ("send_welcome", "451 to the message", 1),
    ],
)
def test_a_mail_in_doubt_is_taken_as_sent_or_sent_again(names, send, fault, mails):
    with MailServer(fault) as server:
        names["SMTP_ADDRESS"] = server.address
        with suppress(OSError):
            names[send]("ann@example.com")
        for _ in range(2):
            names[send]("ann@example.com")
    assert server.delivered == ["ann@example.com"] * mails
